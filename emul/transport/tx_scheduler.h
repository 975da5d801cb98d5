#pragma once

#include "emul/transport/frame_channel.h"

namespace verbshim {

// Owns the lists of what a pool must do before the current verb returns, or soon after: channels
// that may have a frame to send, acks that are delayed, and WQEs with completions to hand out.
// The pool's lock guards it.
class TxScheduler {
 public:
  // An ack waits this many polls for a reply to ride on. Many programs poll a CQ dry first.
  static constexpr int kPollsBeforeAck = 8;

  TxScheduler(PollContext& polling, Housekeeping& housekeeping)
      : polling_(polling), housekeeping_(housekeeping) {}

  List<FrameChannel, ReadyToSend> ready;
  List<CompletionOrder, HasCompletions> completed;
  PollOutput* output = nullptr;        // The array of the poll that is under way, or an empty one.
  bool has_unconnected_flows = false;  // Some flow has used plain UD or datagrams.
  bool lacks_frames = false;  // Some channel has waited for one, and the FrameBalancer watches.

  void complete(CompletionOrder& order, SendWqe& wqe, ibv_wc_status status) {
    wqe.status = status;
    wqe.done = true;
    completed.push_back(order);
  }
  // The channel's slab has no free frame.
  [[gnu::noinline]] void await_frame(FrameChannel& channel) {
    channel.ring.slab()->waiting.push_back(channel);
    if (!std::exchange(lacks_frames, true)) housekeeping_.request();
  }
  void offer_frames(FrameSlab& slab) {
    for (size_t left = slab.free(); left != 0 && !slab.waiting.empty(); --left) {
      ready.push_back(slab.waiting.pop_front());
    }
  }
  // Asks the peer for a frame. If it has gone, the device finds that out at once.
  void ping(FrameChannel& channel) {
    channel.flags |= wire::FrameHeader::kPing;
    ready.push_back(channel);
  }
  // Both ends finish what is in flight, and then the channel ends.
  [[gnu::noinline]] void close(FrameChannel& channel) {
    if (channel.is_closing()) return;
    channel.flags |= wire::FrameHeader::kClosing;
    ready.push_back(channel);
    housekeeping_.request();
  }

  void delay_ack(FrameChannel& channel) {
    if (delayed_.empty()) polls_left_ = kPollsBeforeAck;
    delayed_.push_back(channel);
    polling_.deferred |= PollContext::kDelayedAcks;
  }
  static void cancel_delay(FrameChannel& channel) {
    List<FrameChannel, AckDelayed>::remove(channel);
  }
  // Counts a poll. Returns whether the delay is over, and those channels are ready now.
  bool release_acks(bool may_wait) {
    if (may_wait && (delayed_.empty() || --polls_left_ > 0)) [[likely]] {
      return false;
    }
    while (!delayed_.empty()) ready.push_back(delayed_.pop_front());
    return true;
  }
  // The same for a poll that found nothing, unless it is the last. Returns whether it counted.
  bool count_empty_poll() {
    if (polls_left_ <= 1) return false;
    --polls_left_;
    return true;
  }
  // Lets empty polls pass by again, if no ack is delayed.
  void publish() {
    if (delayed_.empty()) polling_.deferred &= ~PollContext::kDelayedAcks;
  }

 private:
  PollContext& polling_;
  Housekeeping& housekeeping_;
  List<FrameChannel, AckDelayed> delayed_;
  int polls_left_ = 0;
};

}  // namespace verbshim
