#include "tests/unit/pool/mock_peer.h"
#include "tests/unit/swarm.h"

namespace verbshim::test {
namespace {

using PoolConnections = PoolTest;

TEST_F(PoolConnections, FlowsShareOneUntilALargeMessageNeedsItsOwn) {
  const ManualClock clock;
  Swarm swarm(2, 3, 20'000);
  const int64_t before = sim::usage(0).rc_qps;
  // An attempt that is told to join may still have its queue pair when its message has arrived.
  const auto expect_connections = [&](int64_t count) {
    for (Deadline deadline; sim::usage(0).rc_qps > before + count && deadline.wait();) {
    }
    EXPECT_EQ(sim::usage(0).rc_qps - before, count);
  };
  for (const uint32_t from : {0, 2, 4}) {
    for (const uint32_t to : {1, 3, 5}) {
      swarm.send(from, to);
      swarm.drain();
    }
  }
  expect_connections(1);
  swarm.send(0, 1, 20'000);
  swarm.drain();
  expect_connections(2);
}

TEST_F(PoolConnections, OneThatEndsGivesEverythingBack) {
  MockPeer peer;
  peer.clock.settle();
  const sim::Usage before = sim::usage(1);
  peer.connect(peer.hello());
  EXPECT_GT(sim::usage(1).pinned_bytes, before.pinned_bytes);
  peer.hang_up();
  for (Deadline deadline; sim::usage(1) != before && deadline.wait();) {
  }
  EXPECT_EQ(sim::usage(1), before);
}

}  // namespace
}  // namespace verbshim::test
