#include "emul/transport/tx_scheduler.h"

#include "tests/unit/parts/recorded_channel.h"

namespace verbshim {
namespace {

using Scheduler = RecordedChannel;

TEST_F(Scheduler, DelayedAckGoesAfterSoManyPolls) {
  PollContext polling;
  TxScheduler scheduler(polling, housekeeping_);
  scheduler.delay_ack(channel_);
  EXPECT_EQ(polling.deferred, PollContext::kDelayedAcks);
  int polls = 1;
  while (scheduler.count_empty_poll()) ++polls;
  EXPECT_EQ(polls, TxScheduler::kPollsBeforeAck);
  EXPECT_TRUE(scheduler.ready.empty());
  EXPECT_TRUE(scheduler.release_acks(true));
  EXPECT_FALSE(scheduler.ready.empty());
  scheduler.publish();
  EXPECT_EQ(polling.deferred, 0);
}

TEST_F(Scheduler, DelayedAckGoesAtOnceWhenNoProgramPolls) {
  PollContext polling;
  TxScheduler scheduler(polling, housekeeping_);
  scheduler.delay_ack(channel_);
  EXPECT_FALSE(scheduler.release_acks(true));
  EXPECT_TRUE(scheduler.release_acks(false));
  EXPECT_FALSE(scheduler.ready.empty());
}

TEST_F(Scheduler, ChannelIsReadyOnceHoweverOftenItIsAdded) {
  PollContext polling;
  TxScheduler scheduler(polling, housekeeping_);
  scheduler.ping(channel_);
  scheduler.close(channel_);
  EXPECT_EQ(&scheduler.ready.pop_front(), &channel_);
  EXPECT_TRUE(scheduler.ready.empty());
  EXPECT_TRUE(channel_.is_closing());
}

}  // namespace
}  // namespace verbshim
