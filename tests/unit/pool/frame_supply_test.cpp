// How much a pool pins, and that no connection goes short for it.

#include "tests/unit/pool/mock_peer.h"
#include "tests/unit/swarm.h"

namespace verbshim::test {
namespace {

constexpr int64_t kFrame = wire::kFrameBytes;

// Endpoint 0 of a swarm, with every other endpoint for a peer.
struct Hub {
  Hub(uint32_t peers, const sim::Personality& personality, uint32_t longest = 200)
      : swarm((sim::reset(static_cast<int>(peers) + 1, personality), peers + 1), 1, longest) {}

  void exchange(int burst, uint32_t length = Swarm::kShortest) {
    for (uint32_t peer = 1; peer < swarm.size(); ++peer) {
      for (int i = 0; i < burst; ++i) swarm.send(peer, 0, length);
      swarm.send(0, peer, length);
      swarm.drain();
    }
  }
  [[nodiscard]] int64_t pinned() const { return sim::usage(0).pinned_bytes - at_first; }

  Swarm swarm;
  int64_t at_first = sim::usage(0).pinned_bytes;
};

using PoolMemory = PoolTest;

TEST_F(PoolMemory, StaysUnderFourMebibytesInsideAndPastThePool) {
  for (const sim::Personality& personality : {sim::plain, sim::with_srq}) {
    Hub hub(scaled(100), personality, 4000);
    hub.exchange(Swarm::kDepth, 4000);
    // The rest of the 4 MiB is for the plain datagrams that a deep queue pair stages.
    EXPECT_LE(hub.pinned(), (4 << 20) - (300 << 10)) << personality.name;
  }
}

TEST_F(PoolMemory, ConnectionsOnTheDevicesSrqEachAddOneFrame) {
  // On a slow machine the first connections would expire before the last are made.
  const ScopedEnv idle("VERBSHIM_POOL_IDLE", "600s");
  const ScopedEnv size("VERBSHIM_POOL_SIZE", "256");
  const auto pinned_for = [](uint32_t peers) {
    Hub hub(peers, sim::with_srq);
    hub.exchange(1);
    EXPECT_EQ(sim::usage(0).srqs, 1);
    return hub.pinned();
  };
  EXPECT_EQ(pinned_for(72 + 32) - pinned_for(72), 32 * kFrame);
}

TEST_F(PoolMemory, ConnectionStartsShallowAndIsDeepenedByAFullFrame) {
  MockPeer peer;
  EXPECT_EQ(peer.connect(peer.hello()).depth, wire::kMinDepth);
  peer.post_receive(0);
  constexpr uint16_t kPadding = 8000;
  Bytes full =
      encoded(peer.open(), MockPeer::Message{}, wire::Extension{wire::Kind{255}, 0, kPadding});
  full.resize(full.size() + kPadding);
  peer.send_frame(full);
  while (peer.next<wire::FrameHeader>().posted < 1 + wire::kMaxDepth) {
  }
}

TEST_F(PoolMemory, SrqThatLosesFramesWithItsQueuePairsIsReplaced) {
  Hub hub(2, sim::with_srq);
  for (int round = 0; round < scaled(200); ++round) {
    sim::set_faults({.seed = static_cast<uint32_t>(round)});
    hub.exchange(1);
    sim::kill_connections(1);
  }
  hub.exchange(1);
}

TEST_F(PoolMemory, PeersThatAreOutOfReachDoNotKeepFramesFromTheOthers) {
  constexpr uint32_t kLost = 20;
  constexpr uint32_t kLength = 8000;
  sim::reset(2);
  const ManualClock clock;
  // Even endpoints are on host 0. The last of them talks to its neighbour on the same host.
  Swarm swarm(2, kLost + 2, kLength);
  const uint32_t last = 2 * kLost;
  std::deque<Datagrams> contexts;
  for (uint32_t i = 0; i < kLost; ++i) contexts.emplace_back(1);
  const Ah far = swarm.node(0).device.make_ah(contexts[0].node.device.gid());
  const Node& node = swarm.node(0);
  const Cq cq = node.device.make_cq(256);
  const Qp sender =
      make_qp(node.device.pd(), {.type = IBV_QPT_UD, .send_cq = cq.get(), .send_depth = 256});
  activate_ud(sender.get());
  const auto send_to = [&](const Datagrams& peer, uint32_t length) {
    post_send(sender.get(), {.sge = node.slot(0, length), .ah = far.get(), .qpn = peer.qp->qp_num});
  };
  for (const Datagrams& peer : contexts) {
    post_recv(peer.qp.get(), 0, peer.node.slot(0));
    send_to(peer, 8);
    next_success(cq.get());
  }
  swarm.send(last, last + 2);
  swarm.drain();

  sim::set_link(1, false);
  for (int round = 0; round < 3; ++round) {
    for (const Datagrams& peer : contexts) send_to(peer, kLength);
  }
  swarm.send(last, last + 2, kLength);
  const int64_t connections = sim::usage(0).rc_qps;
  for (Deadline deadline; swarm.received() < 2; deadline.pause("the message")) {
    clock.advance(10ms);
    swarm.poll();
  }
  EXPECT_EQ(sim::usage(0).rc_qps, connections) << "it had to wait for connections to break";
  swarm.drain();
}

TEST_F(PoolMemory, PoolWorksWithinTheQueuePairsThatTheDeviceGives) {
  Hub hub(18, sim::plain);
  const int64_t beside_the_pool = sim::usage(0).rc_qps;
  sim::set_rc_qp_limit(0, beside_the_pool + 6);
  const ScopedEnv level("VERBSHIM_LOG", "warn");
  const Device reads_the_level;
  const std::string log = log_of([&] {
    for (int round = 0; round < 3; ++round) {
      for (uint32_t peer = 1; peer < hub.swarm.size(); ++peer) {
        hub.swarm.send(peer, 0);
        hub.swarm.send(0, peer);
      }
      hub.swarm.drain();
    }
  });
  EXPECT_EQ(std::ranges::count(log, '\n'), 1) << log;
  EXPECT_NE(log.find("the device gives no more queues"), std::string::npos) << log;
}

}  // namespace
}  // namespace verbshim::test
