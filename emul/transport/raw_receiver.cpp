#include "emul/transport/raw_receiver.h"

namespace verbshim {
namespace {

// A reservation that lasts this long has paid for its connection.
constexpr auto kWorthwhile = 1s;

// Writes the SGEs that follow the entry's first `skipped` bytes, and returns their count. Some
// devices read a length of zero as 2 GiB.
uint32_t payload_of(const Receive& entry, uint32_t skipped, ibv_sge* to) {
  if (entry.sge_count == 1 && entry.length != skipped) [[likely]] {
    *to = {entry.sges()->addr + skipped, entry.length - skipped, entry.sges()->lkey};
    return 1;
  }
  uint32_t count = 0;
  for (const ibv_sge& sge : std::span(entry.sges(), entry.sge_count)) {
    if (sge.length != skipped) to[count++] = {sge.addr + skipped, sge.length - skipped, sge.lkey};
    skipped = 0;
  }
  return count;
}

}  // namespace

void RawReceiver::begin(FrameChannel& channel) {
  RxStream* stream = channel.rx_streams.empty() ? nullptr : channel.rx_streams.front().get();
  if (stream == nullptr || stream->stop != wire::Status::ok || !channel.is_open() ||
      stream->next != stream->flow->expected || stream->flow->refusal != wire::Status::ok ||
      stream->admission.qkey != channel.rdma_qkey) {
    return channel.fail(nullptr);
  }
  bool is_posted = false;
  {
    Reservation queue(stream->receiver->queue);
    const auto on_contention = [this] {
      any_contended_ = true;
      engine_.wake_background();
    };
    if (!queue.begin(on_contention)) return channel.fail(nullptr);
    channels_.push_back(channel);
    stream->receiver->raw = &channel;
    channel.reserved_at = Clock::now();
    is_posted = prepost(channel, queue);
  }
  if (!is_posted) return recall(channel);
  wire::Writer writer = channel.ring.short_frame();
  channel.acks_due.push_back(*stream);
  channel.write_acks(writer);
  channel.send_frame(writer);
}

bool RawReceiver::prepost(FrameChannel& channel, Reservation& queue) {
  RecvWqeQueue& entries = queue.entries;
  if (!channel.is_open()) return entries.preposted() != 0;
  const uint32_t header = channel.rx_streams.front()->completion.byte_len;
  const uint32_t wanted = std::min(entries.size(), channel.most_receives);
  const auto post_recv = engine_.ctx().device.ops.post_recv;
  std::array<ibv_sge, kMaxReceiveSge> sges;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  ibv_recv_wr wr{make_wr_id(channel.ring.index, WorkKind::raw_receive), nullptr, sges.data(), 0};
  ibv_qp* const qp = channel.ring.qp();
  ibv_recv_wr* bad = nullptr;
  for (; entries.preposted() < wanted; entries.note_preposted()) {
    const Receive& entry = entries.first_unposted();
    if (header != 0 && queue.locate_head(entry, header) == nullptr) return entries.preposted() != 0;
    wr.num_sge = static_cast<int>(payload_of(entry, header, sges.data()));
    if (post_recv(qp, &wr, &bad) != 0) return entries.preposted() != 0;
  }
  channel.most_preposted = std::max({channel.most_preposted, entries.preposted(), 1U});
  channel.refill_at = channel.most_preposted - channel.most_preposted / 8 - 1;
  // Otherwise the sender would soon meet an RNR, although the program has posted more.
  if (entries.preposted() <= channel.most_preposted / 4) queue.await_post(engine_);
  return true;
}

void RawReceiver::on_receives_posted() {
  channels_.for_each([this](FrameChannel& channel) {
    const auto is_posted = [&] {
      Reservation queue(channel.target->queue);
      return prepost(channel, queue);
    };
    if (!is_posted()) recall(channel);
  });
}

void RawReceiver::on_completion(FrameChannel& channel, const ibv_wc& wc) {
  if (wc.status == IBV_WC_SUCCESS && deliver(channel, wc, *scheduler_.output)) return;
  // The sender gets an error too, and sends the message again in a frame.
  channel.fail(wc.status != IBV_WC_WR_FLUSH_ERR ? "a message failed its receive" : nullptr);
  // No pool sends what this is, and the device may go on taking receives.
  if (wc.status == IBV_WC_SUCCESS && channel.ring.qp() != nullptr) {
    engine_.ctx().device.move_to(channel.ring.qp(), IBV_QPS_ERR);
  }
  end(channel);
}

void RawReceiver::recall(FrameChannel& channel) {
  channel.fail(nullptr);
  if (!is_reserving(channel)) return;
  if (Reservation(channel.target->queue).entries.preposted() == 0) return end(channel);
  if (!std::exchange(channel.is_recalled, true)) {
    channel.has_lost_device = engine_.ctx().device.move_to(channel.ring.qp(), IBV_QPS_ERR) == EIO;
  }
}

void RawReceiver::end(FrameChannel& channel) {
  if (!is_reserving(channel)) return;
  List<FrameChannel, Preposting>::remove(channel);
  RxEndpoint& receiver = *channel.target;
  receiver.raw = nullptr;
  if (Clock::now() - channel.reserved_at >= kWorthwhile) {
    receiver.raw_threshold = RxEndpoint::kFirstRawThreshold;
  }
  Reservation(receiver.queue).end();
  flows_.resume_starved(false);
}

void RawReceiver::recall_contended() {
  if (!any_contended_.exchange(false)) return;
  channels_.for_each([this](FrameChannel& channel) {
    if (Reservation(channel.target->queue).is_contended()) recall(channel);
  });
  housekeeping_.request();
}

}  // namespace verbshim
