#include <future>

#include "tests/unit/pool/mock_peer.h"

namespace verbshim::test {
namespace {

using PoolLinger = PoolTest;

std::future<void> destroy_with_a_send_in_flight(MockPeer& peer) {
  peer.post_send(0);
  peer.next_request();
  peer.accept();
  peer.next<wire::Message>();
  auto destroyed = std::async(std::launch::async, [&peer] { peer.program.qp.reset(); });
  EXPECT_EQ(destroyed.wait_for(100ms), std::future_status::timeout);
  return destroyed;
}

TEST_F(PoolLinger, DestroyWaitsForTheAck) {
  const ScopedEnv linger("VERBSHIM_RD_LINGER", "1s");
  MockPeer peer;
  const auto destroyed = destroy_with_a_send_in_flight(peer);
  peer.acknowledge(1);
  EXPECT_EQ(destroyed.wait_for(20s), std::future_status::ready);
}

TEST_F(PoolLinger, DestroyWaitsNoLongerThanTheSetting) {
  const ScopedEnv linger("VERBSHIM_RD_LINGER", "1s");
  MockPeer peer;
  const auto destroyed = destroy_with_a_send_in_flight(peer);
  peer.clock.advance(1s);
  EXPECT_EQ(destroyed.wait_for(20s), std::future_status::ready);
}

TEST_F(PoolLinger, ManyQueuePairsOfManyContextsWaitOnce) {
  const ScopedEnv linger("VERBSHIM_RD_LINGER", "1s");
  const ManualClock clock;
  const Datagrams without_receives(1);
  std::deque<Datagrams> senders;
  for (int i = 0; i < 8; ++i) {
    const Datagrams& sender = senders.emplace_back(0);
    const Ah ah = sender.node.device.make_ah(without_receives.node.device.gid());
    post_send(sender.qp.get(),
              {.sge = sender.node.slot(0, 8), .ah = ah.get(), .qpn = without_receives.qp->qp_num});
  }
  const auto destroyed = std::async(std::launch::async, [&] { senders.clear(); });
  EXPECT_EQ(destroyed.wait_for(500ms), std::future_status::timeout);
  clock.advance(1s);
  EXPECT_EQ(destroyed.wait_for(20s), std::future_status::ready);
  // If that has failed, this lets the test end.
  while (destroyed.wait_for(1ms) != std::future_status::ready) clock.advance(1s);
}

}  // namespace
}  // namespace verbshim::test
