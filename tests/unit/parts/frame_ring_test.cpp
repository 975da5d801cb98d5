#include "tests/unit/parts/recorded_channel.h"

namespace verbshim {
namespace {

using Ring = RecordedChannel;

TEST_F(Ring, EachSendSpendsACreditAndEveryHalfRingIsSignalled) {
  EXPECT_EQ(posted_.receives, kDepth);
  while (ring_.credits() != 0) ASSERT_TRUE(ring_.send_frame(4, 0, 0, false));
  EXPECT_EQ(posted_.signalled, (std::vector{false, true, false, true}));
  EXPECT_FALSE(ring_.has_free_frame());
  ring_.on_frames_done(2);
  EXPECT_TRUE(ring_.has_free_frame());
  EXPECT_TRUE(ring_.is_done(2));
  EXPECT_FALSE(ring_.is_done(3));
}

TEST_F(Ring, RefusesCreditThatShrinksOrCannotExist) {
  EXPECT_FALSE(ring_.take_credit(kDepth - 1));
  EXPECT_FALSE(ring_.take_credit(wire::kMaxDepth + wire::kMaxRts + 1));
  EXPECT_EQ(ring_.credits(), kDepth);
}

TEST_F(Ring, CountsSurviveWrapping) {
  for (uint32_t sent = 1; sent <= 70'000; ++sent) {
    ring_.take_frame();
    ASSERT_TRUE(ring_.post_frame_receive());
    ASSERT_TRUE(ring_.send_frame(4, 0, 0, false));
    ring_.on_frames_done(sent);
    // The peer mirrors this end.
    ASSERT_TRUE(ring_.take_credit(posted_.headers.back().posted));
    ASSERT_EQ(ring_.credits(), kDepth);
    ASSERT_EQ(ring_.peer_credits(), kDepth);
  }
}

}  // namespace
}  // namespace verbshim
