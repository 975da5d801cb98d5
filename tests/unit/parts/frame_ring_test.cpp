#include "tests/unit/parts/recorded_channel.h"

namespace verbshim {
namespace {

using Ring = RecordedChannel;

TEST_F(Ring, EachSendSpendsACreditAndEveryHalfRingIsSignalled) {
  EXPECT_EQ(posted_.receives, kDepth);
  ASSERT_TRUE(ring_.take_credit(FrameRing::kSlots));
  while (ring_.credits() != 0) ASSERT_TRUE(send_empty_frame());
  std::vector<bool> expected(FrameRing::kSlots);
  expected[7] = expected[15] = true;
  EXPECT_EQ(posted_.signalled, expected);
  EXPECT_FALSE(ring_.has_free_frame());
  EXPECT_FALSE(ring_.on_frames_done(8));
  EXPECT_TRUE(ring_.has_free_frame());
  EXPECT_TRUE(ring_.is_done(8));
  EXPECT_FALSE(ring_.is_done(9));
}

TEST_F(Ring, OnlyAFrameThatOutgrowsASlotTakesOneFromTheSlab) {
  const size_t free = slab_.free();
  for (const uint32_t bytes : {FrameRing::kSlotBytes, FrameRing::kSlotBytes + 1}) {
    wire::Writer frame = ring_.long_frame();
    frame.skip(bytes - frame.size());
    ASSERT_TRUE(channel_.send_frame(frame));
  }
  EXPECT_EQ(posted_.signalled, (std::vector{false, true}));
  EXPECT_EQ(slab_.free(), free - 1);
  EXPECT_TRUE(ring_.on_frames_done(2));
  EXPECT_EQ(slab_.free(), free);
}

TEST_F(Ring, GivesFramesBackAsTheyArriveAfterItsDepthIsLowered) {
  const size_t free = slab_.free();
  ring_.set_depth(8);
  ASSERT_TRUE(ring_.fill(8));
  ring_.set_depth(kDepth);
  for (size_t arrived = 1; arrived <= 6; ++arrived) {
    ring_.take_frame({});
    ASSERT_TRUE(ring_.fill(kDepth));
    EXPECT_EQ(slab_.free(), std::min(free, free - 4 + arrived));
  }
  EXPECT_EQ(ring_.frames_posted(), kDepth);
  EXPECT_TRUE(slab_.trim(0).empty());
  ring_.detach();
  EXPECT_EQ(slab_.trim(0).size(), 1);
}

TEST_F(Ring, RefusesCreditThatShrinksOrCannotExist) {
  EXPECT_FALSE(ring_.take_credit(kDepth - 1));
  EXPECT_FALSE(ring_.take_credit(wire::kMaxDepth + wire::kMaxRts + 1));
  EXPECT_EQ(ring_.credits(), kDepth);
}

TEST_F(Ring, CountsSurviveWrapping) {
  for (uint32_t sent = 1; sent <= 70'000; ++sent) {
    ring_.take_frame({});
    ASSERT_TRUE(ring_.post_frame_receive());
    ASSERT_TRUE(send_empty_frame());
    ring_.on_frames_done(sent);
    // The peer mirrors this end.
    ASSERT_TRUE(ring_.take_credit(posted_.headers.back().posted));
    ASSERT_EQ(ring_.credits(), kDepth);
    ASSERT_EQ(ring_.peer_credits(), kDepth);
  }
}

}  // namespace
}  // namespace verbshim
