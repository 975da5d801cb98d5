#include "emul/transport/raw_sender.h"

namespace verbshim {

void RawSender::send(FrameChannel& channel) {
  if (!channel.is_open()) return;
  TxFlow* flow = channel.direct_flow();
  if (flow == nullptr) {
    if (channel.is_closing()) channel.fail(nullptr);
    return;
  }
  if (flow->needs_open) send_open(channel, *flow);
  while (!flow->unsent.empty() && !flow->paused && channel.is_open() && !channel.is_closing() &&
         flow->in_flight < FrameRing::kMaxRequests) {
    if (!send_next(channel, *flow)) scheduler_.close(channel);
  }
  if (!channel.is_closing() || flow->in_flight != 0) return;
  channel.fail(nullptr);
  flows_.detach(*flow);
  flows_.schedule(*flow);
}

// The peer's ack says that its receives are posted.
void RawSender::send_open(FrameChannel& channel, TxFlow& flow) {
  wire::Writer writer = channel.ring.short_frame();
  writer.write(
      open_of(flow, flow.unsent.empty() ? flow.peer.next_sequence : flow.unsent.front().sequence));
  flow.needs_open = false;
  flow.paused = flow.resumable = true;
  channel.send_frame(writer);
}

// Returns false if the flow must go back to frames.
bool RawSender::send_next(FrameChannel& channel, TxFlow& flow) {
  SendWqe& wqe = flow.unsent.front();
  if ((wqe.traits & ~SendWqe::kLarge) != 0 || !suits(channel, wqe)) {
    flow.peer.needs_frames = true;
    return false;
  }
  if (wqe.record.length <= kShortMessage && flow.in_flight >= kQueue) {
    if (++channel.queueing >= kMaxQueueing) return false;
  } else if (channel.queueing != 0) {
    --channel.queueing;
  }
  // The device checks the program's keys itself.
  const bool is_ready = (!wqe.is_inline && wqe.record.length != 0) ||
                        flow.sender.queue.prepare_for_device(wqe) == IBV_WC_SUCCESS;
  if (!is_ready || !channel.ring.post_raw(wqe, 0)) return false;
  wqe.record.kind = wire::Kind::message;
  note_sent(flow, flow.unsent.pop_front());
  return true;
}

void RawSender::on_completion(FrameChannel& channel, const ibv_wc& wc) {
  channel.ring.on_request_done();
  TxFlow* flow = channel.tx_streams.front();
  if (wc.status != IBV_WC_SUCCESS || flow == nullptr || channel.had_error) {
    channel.had_error = true;
    return wc.status != IBV_WC_SUCCESS ? channel.fail_with(wc.status) : channel.fail(nullptr);
  }
  scheduler_.complete(flow->order, note_done(channel, *flow), IBV_WC_SUCCESS);
  scheduler_.ready.push_back(channel);
}

}  // namespace verbshim
