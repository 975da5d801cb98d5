#include "tests/unit/parts/recorded_channel.h"

namespace verbshim {
namespace {

using Channel = RecordedChannel;

TEST_F(Channel, ReturnsCreditOnlyWhenThePeerHasLessThanHalf) {
  for (const bool is_due : {false, false, true}) {
    ring_.take_frame({});
    ring_.post_frame_receive();
    EXPECT_EQ(channel_.is_frame_due(), is_due);
  }
  ASSERT_TRUE(send_empty_frame());
  EXPECT_EQ(posted_.headers.back().posted, kDepth + 3);
  EXPECT_FALSE(channel_.is_frame_due());
}

TEST_F(Channel, SendsAPingOnceAndClosingInEveryFrame) {
  channel_.flags = wire::FrameHeader::kPing | wire::FrameHeader::kClosing;
  send_empty_frame();
  send_empty_frame();
  EXPECT_EQ(posted_.headers[0].flags, wire::FrameHeader::kPing | wire::FrameHeader::kClosing);
  EXPECT_EQ(posted_.headers[1].flags, wire::FrameHeader::kClosing);
}

TEST_F(Channel, HoldsDataBackAfterFourUnansweredFramesUnlessItFillsOne) {
  for (int frame = 0; frame < 4; ++frame) {
    EXPECT_TRUE(channel_.wants_data());
    channel_.count_data_frame(1);
  }
  EXPECT_FALSE(channel_.wants_data());
  channel_.backlog = wire::kMaxEager;
  EXPECT_TRUE(channel_.wants_data());
}

TEST_F(Channel, BreaksAndWakesTheThreadWhenTheDeviceRefuses) {
  posted_.error = ENOMEM;
  EXPECT_FALSE(send_empty_frame());
  EXPECT_TRUE(channel_.is_broken());
  EXPECT_EQ(wakes_, 1);
}

#ifdef VERBSHIM_CHECK_INVARIANTS
TEST_F(Channel, DebugBuildStopsAtAChangeOfStateThatIsNotAllowed) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(channel_.enter(FrameChannel::State::connecting), "next > state_");
  EXPECT_DEATH(Lock().unlock(), "is_held");
}
#endif

}  // namespace
}  // namespace verbshim
