// How many RC sends the messages take.

#include "tests/unit/pool/mock_peer.h"
#include "tests/unit/swarm.h"

namespace verbshim::test {
namespace {

// The parameter is pool_size. Its extremes give connections the most frames and the fewest.
class PoolFrames : public PoolTest, public testing::WithParamInterface<const char*> {
 protected:
  // With time stopped, the background thread sends no ack. The first rounds connect.
  static uint64_t sends_in(uint32_t longest, const std::function<void(Swarm&)>& round) {
    const ScopedEnv pool("VERBSHIM_POOL_SIZE", GetParam());
    const ManualClock clock;
    Swarm swarm(2, 1, longest);
    for (int warm_up = 0; warm_up < 3; ++warm_up) {
      round(swarm);
      clock.settle();
    }
    const uint64_t before = sim::totals().rc_messages;
    round(swarm);
    const uint64_t sends = sim::totals().rc_messages - before;
    swarm.drain();
    return sends;
  }
};

TEST_P(PoolFrames, AcksAndCreditsRideOnReplies) {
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
  EXPECT_EQ(sends_in(Swarm::kShortest, ping_pong), kMessages);
}

TEST_P(PoolFrames, LargeMessageTakesRtsCtsPayloadAndAck) {
  constexpr uint32_t kLength = 20'000;
  const auto one = [](Swarm& swarm) {
    swarm.send(0, 1, kLength);
    swarm.drain();
  };
  EXPECT_EQ(sends_in(kLength, one), 4);
}

TEST_P(PoolFrames, StreamSendsOnlyTwoMessagesOfABurstAlone) {
  const auto burst = [](Swarm& swarm) {
    for (uint32_t i = 0; i < Swarm::kDepth; ++i) swarm.send(0, 1);
    swarm.drain();
  };
  // Those two, one frame for the rest, and at most two acks.
  EXPECT_LE(sends_in(Swarm::kShortest, burst), 5);
}

using PoolFrameWriter = PoolTest;

TEST_F(PoolFrameWriter, ASignalledSendTakesTheUnsignalledOnesBeforeItAlong) {
  constexpr int kRun = 60;
  MockPeer peer;
  peer.post_send(0);
  peer.next_request();
  peer.accept();
  peer.next<wire::Message>();
  const auto count_arrivals = [&] {
    int count = 0;
    while (peer.take<wire::Message>()) ++count;
    return count;
  };
  for (int id = 1; id < kRun; ++id) peer.post_send(id, 0);
  const int early = count_arrivals();
  EXPECT_LT(early, kRun / 4);
  peer.post_send(kRun);
  EXPECT_EQ(early + count_arrivals(), kRun);
}

INSTANTIATE_TEST_SUITE_P(, PoolFrames, testing::Values("1", "4096"));

}  // namespace
}  // namespace verbshim::test
