#pragma once

#include "emul/transport/tx_flow_table.h"

namespace verbshim {

// The active end of raw channels. There a message is one RC send from the program's buffer into the
// peer's, and the device's own ack completes it. Whatever goes wrong ends the channel, and the flow
// sends again in frames, which finds the cause. Its state is in each channel, and the pool's lock
// guards that.
class RawSender {
 public:
  // Frames hold at least two messages of this length, and so carry a queue of them faster.
  static constexpr uint32_t kShortMessage = wire::kMaxEager / 2;

  RawSender(Engine& engine, TxScheduler& scheduler, TxFlowTable& flows)
      : counters_(engine.counters()),
        polling_(engine.polling()),
        scheduler_(scheduler),
        flows_(flows) {}

  // The fast path, for a WQE with none before it. Returns whether it was sent.
  [[gnu::always_inline]] bool send_alone(TxFlow& flow, SendWqe& wqe) {
    FrameChannel& channel = *flow.channel;
    if (!wqe.is_fast || wqe.record.length == 0 || flow.paused || flow.in_flight >= kQueue ||
        channel.queueing != 0 || !channel.is_open() || channel.flags != 0 || !suits(channel, wqe)) {
      return false;
    }
    const bool is_inline = can_inline(channel, flow, wqe);
    if ((wqe.is_inline && !is_inline) ||
        !channel.ring.post_raw(wqe, is_inline ? IBV_SEND_INLINE : 0)) {
      return false;
    }
    note_sent(flow, wqe);
    return true;
  }
  // Sends all that the channel may send now, and ends it if it is closing and drained.
  [[gnu::noinline]] void send(FrameChannel& channel);

  // The fast path for a send that has succeeded, and that nothing waits for. Returns whether it
  // took the completion.
  [[gnu::always_inline]] static bool complete_alone(FrameChannel& channel, PollOutput& output) {
    TxFlow* flow = channel.tx_streams.front();
    if (flow == nullptr || !channel.is_open() || channel.flags != 0 || !flow->unsent.empty()) {
      return false;
    }
    const SendWqe& wqe = flow->unacked.front();
    const SendWqe* later = wqe.later;
    if (flow->order.oldest != &wqe || (later != nullptr && (later->done || !later->transmitted))) {
      return false;
    }
    channel.ring.on_request_done();
    note_done(channel, *flow);
    flow->sender.queue.retire_send(flow->order, flow->sender.number, output);
    return true;
  }
  [[gnu::noinline]] void on_completion(FrameChannel& channel, const ibv_wc& wc);

 private:
  static constexpr uint32_t kQueue = 4;  // So many messages in flight count as a queue.
  static constexpr uint8_t kMaxQueueing = 32;

  // A completion does not say whether its message was solicited.
  static bool suits(const FrameChannel& channel, const SendWqe& wqe) {
    return wqe.record.qkey == channel.rdma_qkey &&
           (wqe.record.flags & wire::Message::kSolicited) == 0;
  }
  // For a WQE with one SGE. The device checks no key of an inline send, and reads its address as it
  // is, which is wrong in a region with an IOVA of its own.
  bool can_inline(const FrameChannel& channel, const TxFlow& flow, const SendWqe& wqe) {
    return wqe.record.length <= channel.ring.max_inline &&
           flow.sender.queue.locate_payload(wqe, polling_.mr_cache) ==
               reinterpret_cast<const std::byte*>(wqe.sges->addr) &&
           wqe.sges->addr != 0;
  }
  void note_sent(TxFlow& flow, SendWqe& wqe) {
    wqe.is_fast = false;
    wqe.transmitted = true;
    flow.unacked.push_back(wqe);
    ++flow.in_flight;
    counters_.messages_sent.add();
    // Nothing waits for its completion but the program, so the background thread may stay away.
    polling_.polled = true;
  }
  static SendWqe& note_done(FrameChannel& channel, TxFlow& flow) {
    channel.heard = channel.carried = true;
    --flow.in_flight;
    flow.linger_until = kNever;
    return flow.unacked.pop_front();
  }
  void send_open(FrameChannel& channel, TxFlow& flow);
  bool send_next(FrameChannel& channel, TxFlow& flow);

  Counters& counters_;
  PollContext& polling_;
  TxScheduler& scheduler_;
  TxFlowTable& flows_;
};

}  // namespace verbshim
