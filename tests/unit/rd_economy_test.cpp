// What reliable datagrams spend: sends on the wire, and places in the pool.

#include "tests/unit/fixture.h"
#include "tests/unit/swarm.h"

namespace verbshim::test {
namespace {

// The parameter is pool_size. Its extremes give connections the most frames and the fewest.
class RdSends : public PluginTest, public testing::WithParamInterface<const char*> {
 protected:
  // A pause lets the background thread send an ack, so the best of several stretches counts.
  static uint64_t fewest_in(uint32_t longest, const std::function<void(Swarm&)>& stretch) {
    const ScopedEnv pool("VERBSHIM_POOL_SIZE", GetParam());
    Swarm swarm(2, 1, longest);
    uint64_t fewest = UINT64_MAX;
    for (int tries = 0; tries < 30; ++tries) {
      const uint64_t before = sim::totals().rc_messages;
      stretch(swarm);
      fewest = std::min(fewest, sim::totals().rc_messages - before);
    }
    swarm.drain();
    return fewest;
  }
};

TEST_P(RdSends, AcksAndCreditsRideOnReplies) {
  constexpr int kMessages = 24;
  const auto ping_pong = [](Swarm& swarm) {
    for (int turn = 0; turn < kMessages; ++turn) {
      const uint64_t received = swarm.received();
      swarm.send(turn % 2, 1 - turn % 2);
      for (Deadline deadline; swarm.received() == received;) {
        if (!swarm.poll()) deadline.pause("a message");
      }
    }
  };
  EXPECT_EQ(fewest_in(Swarm::kShortest, ping_pong), kMessages);
}

TEST_P(RdSends, LargeMessageTakesOfferGrantPayloadAndAck) {
  constexpr int kMessages = 4;
  constexpr uint32_t kLength = 20'000;
  const auto one_by_one = [](Swarm& swarm) {
    for (int i = 0; i < kMessages; ++i) {
      swarm.send(0, 1, kLength);
      swarm.drain();
    }
  };
  EXPECT_EQ(fewest_in(kLength, one_by_one), 4 * kMessages);
}

TEST_P(RdSends, StreamSendsOnlyTwoMessagesOfABurstAlone) {
  const auto burst = [](Swarm& swarm) {
    for (uint32_t i = 0; i < Swarm::kDepth; ++i) swarm.send(0, 1);
    swarm.drain();
  };
  // Those two, one frame for the rest, and at most two acks.
  EXPECT_LE(fewest_in(Swarm::kShortest, burst), 5);
}

INSTANTIATE_TEST_SUITE_P(, RdSends, testing::Values("1", "4096"));

using RdContexts = PluginTest;

TEST_F(RdContexts, NewcomerToAFullPoolDoesNotEvictEveryOtherContext) {
  constexpr int kPlaces = 24;
  const ScopedEnv rd("VERBSHIM_RD", "require");
  const Datagrams hub(1);
  const ScopedEnv pool("VERBSHIM_POOL_SIZE", std::to_string(kPlaces));
  std::deque<Datagrams> contexts;
  for (int i = 0; i <= kPlaces; ++i) contexts.emplace_back(0);
  const int64_t beside_the_pool = sim::usage(0).rc_qps;
  for (const Datagrams& context : contexts) {
    ASSERT_EQ(context.send_to(hub, route_to(hub.node.device.gid())), IBV_WC_SUCCESS);
  }
  // One would do. A slow machine gives more of them their turn before the first has closed.
  EXPECT_GT(sim::usage(0).rc_qps - beside_the_pool, kPlaces / 3);
}

}  // namespace
}  // namespace verbshim::test
