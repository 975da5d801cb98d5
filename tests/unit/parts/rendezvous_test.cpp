#include "tests/unit/parts/recorded_channel.h"

namespace verbshim {
namespace {

using Rendezvous = RecordedChannel;

TEST_F(Rendezvous, SenderTakesOnlyCtssWithRisingPositionsThatItHasCreditFor) {
  RendezvousTx& sender = channel_.rendezvous_tx;
  const auto takes = [&](uint16_t position) {
    return sender.on_cts(ring_, {wire::Kind::cts, 0, position, 0});
  };
  EXPECT_FALSE(takes(1));
  sender.enable();
  EXPECT_FALSE(takes(kDepth));
  EXPECT_TRUE(takes(1));
  EXPECT_FALSE(takes(1));
  EXPECT_FALSE(sender.is_due(ring_));
  send_empty_frame();
  EXPECT_TRUE(sender.is_due(ring_));
  EXPECT_STREQ(sender.send_payload(ring_, nullptr), "the peer sent a CTS that answers no RTS");
}

TEST_F(Rendezvous, ReceiverNamesThePayloadsPositionAndPostsAFrameBehindIt) {
  RendezvousRx& receiver = channel_.rendezvous_rx;
  receiver.enable(1);
  RendezvousRx::Receive receive{};
  receive.sequence = 42;
  ring_.take_frame({});  // It held the RTS.
  ASSERT_TRUE(receiver.post(ring_, receive, receive.loan));
  ASSERT_TRUE(receiver.replenish(ring_));
  EXPECT_EQ(posted_.receives, kDepth + 2);

  wire::Writer writer = ring_.short_frame();
  receiver.write_cts(writer);
  wire::Cts cts{};
  memcpy(&cts, writer.begin() + sizeof(wire::FrameHeader), sizeof cts);
  EXPECT_EQ(cts.position, kDepth);
  EXPECT_EQ(cts.sequence, 42);
  for (int frame = 1; frame < kDepth; ++frame) {
    EXPECT_FALSE(receiver.is_next(ring_));
    ring_.take_frame({});
  }
  EXPECT_TRUE(receiver.is_next(ring_));
}

}  // namespace
}  // namespace verbshim
