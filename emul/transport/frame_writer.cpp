#include "emul/transport/frame_writer.h"

namespace verbshim {
namespace {

// RTSs go out in batches, since each frame of them costs a frame of CTSs.
constexpr uint32_t kRtsBeforeRefill = wire::kMaxRts / 2;
constexpr uint32_t kMaxShortMessage =
    FrameRing::kSlotBytes - sizeof(wire::FrameHeader) - sizeof(wire::Message) - sizeof(wire::Ack);

// The peer admits RDMA when a channel is made, for one Q_Key. It may have allowed more since.
bool needs_new_admission(const FrameChannel& channel, const SendWqe& wqe) {
  return (wqe.traits & (SendWqe::kRdma | SendWqe::kFailed)) == SendWqe::kRdma &&
         (wqe.record.qkey != channel.rdma_qkey ||
          ((channel.access & wqe.remote_access()) == 0 && !channel.made_for_rdma));
}

// Readies a WQE for the channel's device to read or write. Returns the error that it would give.
ibv_wc_status prepare_for(const FrameChannel& channel, SendQueue& queue, SendWqe& wqe) {
  MirroredKeys* keys = channel.ring.keys.get();
  if (keys != nullptr && wqe.is_inline)
    return keys->add_inline_data(queue.inline_data()) ? IBV_WC_SUCCESS : IBV_WC_LOC_QP_OP_ERR;
  if (const ibv_wc_status error = queue.prepare_for_device(wqe)) return error;
  return keys == nullptr || keys->translate({wqe.sges, wqe.sge_count}) != nullptr
             ? IBV_WC_SUCCESS
             : IBV_WC_LOC_QP_OP_ERR;
}

// The rkey for the peer's device. If it is empty, the peer has been asked.
std::optional<uint32_t> rkey_for(FrameChannel& channel, const SendWqe& wqe) try {
  RemoteKeys* keys = channel.remote_keys.get();
  if (keys == nullptr) return wqe.rkey;
  // Devices check no key for no bytes.
  if (wqe.record.length == 0) return MirroredKeys::kInvalid;
  const std::optional<uint32_t> known = keys->find(wqe.rkey);
  if (!known && keys->begin_query(wqe.rkey))
    channel.add_extension(wire::Kind::key_query, wire::Key{wqe.rkey});
  return known;
} catch (const std::exception&) {
  channel.fail("there was no memory for a query");
  return std::nullopt;
}

// For a channel that is closing. Returns whether both ends have drained it.
bool note_drained(FrameChannel& channel) {
  if (channel.ring.requests() == 0 && !channel.any_flow(std::mem_fn(&TxFlow::has_in_flight))) {
    channel.flags |= wire::FrameHeader::kDrained;
  }
  return (channel.flags_sent & channel.peer_flags & wire::FrameHeader::kDrained) != 0 &&
         channel.ring.all_frames_done();
}

// Returns the end of what it wrote.
[[gnu::always_inline]] inline std::byte* write_fast(SendWqe& wqe, uint16_t stream,
                                                    const std::byte* payload, std::byte* to) {
  const size_t length = wqe.record.length;
  wqe.is_fast = false;
  wqe.transmitted = true;
  memcpy(to, &wqe.record, sizeof(wire::Message));
  memcpy(to + offsetof(wire::Message, stream), &stream, sizeof(stream));
  return static_cast<std::byte*>(memcpy(to + sizeof(wire::Message), payload, length)) + length;
}

}  // namespace

// Returns null unless the WQE may take the fast path and the CPU may read its payload.
[[gnu::always_inline]] inline const std::byte* FrameWriter::fast_payload(const TxEndpoint& sender,
                                                                         const SendWqe& wqe) {
  return wqe.is_fast ? sender.queue.locate_payload(wqe, mr_cache_) : nullptr;
}

[[gnu::flatten]] bool FrameWriter::send_alone(TxFlow& flow, SendWqe& wqe) {
  if (flow.needs_open || flow.paused || flow.rendezvous_only || flow.in_flight >= flow.window) {
    return false;
  }
  FrameChannel& channel = *flow.channel;
  if (!channel.is_open() || channel.direct || channel.flags != 0 || !channel.ready.empty() ||
      !channel.wants_data() || !channel.ring.has_free_frame() || channel.ring.credits() <= 1) {
    return false;
  }
  const std::byte* payload = fast_payload(flow.sender, wqe);
  const bool is_short = wqe.record.length <= kMaxShortMessage;
  if (payload == nullptr || (!is_short && channel.ring.slab()->free() == 0)) return false;

  flow.unacked.push_back(wqe);
  ++flow.in_flight;
  channel.count_data_frame(1);
  channel.backlog = 0;
  counters_.messages_sent.add();
  counters_.bytes_copied.add(wqe.record.length);
  wire::Writer writer = is_short ? channel.ring.short_frame() : channel.ring.long_frame();
  writer.skip(write_fast(wqe, flow.stream, payload, writer.next()) - writer.next());
  if (!channel.acks_due.empty()) {
    channel.write_acks(writer);
    TxScheduler::cancel_delay(channel);
    scheduler_.publish();
  }
  if (channel.send_frame(writer) && channel.must_send) [[unlikely]] {
    scheduler_.ready.push_back(channel);
  }
  return true;
}

void FrameWriter::send(FrameChannel& channel, bool flush_acks) {
  const FrameRing& ring = channel.ring;
  // RDMA needs neither a frame nor a credit.
  if (channel.direct && !channel.ready.empty() && channel.is_open() &&
      !next_message(channel.ready.front()) && !channel.ready.empty()) {
    channel.ready.pop_front();
  }
  while (channel.is_open()) {
    const bool has_cts = channel.rendezvous_tx.pending() != 0;
    if (channel.rendezvous_tx.is_due(ring)) {
      if (send_payload(channel)) continue;
      return;
    }
    if (channel.is_closing() && note_drained(channel)) [[unlikely]] {
      return channel.fail(nullptr);
    }
    const bool has_data = !channel.ready.empty() && (has_cts || channel.wants_data());
    // An empty frame also uses up a receive that stands in front of a payload's.
    const bool urgent = has_cts || channel.is_frame_due();
    if (!has_data && !urgent && !(flush_acks && !channel.acks_due.empty())) break;
    const uint32_t credits = ring.credits() - channel.rendezvous_tx.pending();
    if (!ring.has_free_frame() || credits == 0 ||
        (credits == 1 && !has_cts && !channel.may_spend_last_credit()))
      return;

    wire::Writer writer = has_data ? ring.long_frame() : ring.short_frame();
    channel.write_acks(writer);
    if (channel.unsent_extensions() != 0) [[unlikely]] {
      channel.write_extensions(writer);
    }
    const uint64_t sent_before = counters_.messages_sent.own();
    if (has_data && write_flows(channel, writer)) {
      channel.count_data_frame(counters_.messages_sent.own() - sent_before);
    }
    if (!channel.is_open()) return;
    if (writer.empty() && !urgent) {
      if (has_data && (channel.ready.empty() || ring.slab()->free() != 0)) continue;
      if (has_data) scheduler_.await_frame(channel);
      break;
    }
    if (!channel.send_frame(writer)) return;
    if (channel.ready.empty() && !has_cts && !channel.must_send && !channel.is_closing()) break;
  }
  if (channel.acks_due.empty()) {
    TxScheduler::cancel_delay(channel);
  } else if (!flush_acks && channel.is_open()) {
    scheduler_.delay_ack(channel);
  }
}

bool FrameWriter::send_payload(FrameChannel& channel) {
  if (channel.ring.requests() == FrameRing::kMaxRequests) return false;
  const char* fault = channel.rendezvous_tx.send_payload(channel.ring, channel.direct_flow());
  if (fault != nullptr) channel.fail(fault);
  return fault == nullptr;
}

// Returns whether the frame got a message or an RTS.
bool FrameWriter::write_flows(FrameChannel& channel, wire::Writer& writer) {
  bool wrote = false;
  while (!channel.ready.empty()) {
    TxFlow& flow = channel.ready.pop_front();
    if (write_messages(flow, writer, wrote)) continue;
    // The frame is full, and the next one begins with another flow.
    channel.ready.push_back(flow);
    channel.backlog -= std::min(channel.backlog, writer.size());
    return wrote;
  }
  channel.backlog = 0;
  return wrote;
}

// The fast path for several messages of one flow. Returns whether it wrote any.
inline bool FrameWriter::write_run(TxFlow& flow, wire::Writer& writer) {
  const uint32_t most = flow.window - std::min(flow.window, flow.in_flight);
  const uint16_t stream = flow.stream;
  const TxEndpoint& sender = flow.sender;
  std::byte* const start = writer.next();
  std::byte* const end = start + writer.room();
  std::byte* next = start;
  auto last = flow.unsent.before_begin();
  uint32_t count = 0;
  for (auto wqe = flow.unsent.begin(); wqe != flow.unsent.end() && count != most;
       last = wqe++, ++count) {
    const std::byte* payload = fast_payload(sender, *wqe);
    if (payload == nullptr || next + sizeof(wire::Message) + wqe->record.length > end) break;
    next = write_fast(*wqe, stream, payload, next);
  }
  if (count == 0) return false;
  flow.unacked.splice_after(flow.unacked.last(), flow.unsent, flow.unsent.before_begin(), last,
                            count);
  flow.in_flight += count;
  writer.skip(next - start);
  counters_.messages_sent.add(count);
  counters_.bytes_copied.add(next - start - count * sizeof(wire::Message));
  return true;
}

// Returns false if the flow has more than the frame holds.
inline bool FrameWriter::write_messages(TxFlow& flow, wire::Writer& writer, bool& wrote) {
  const bool is_eager = !flow.channel->direct && !flow.rendezvous_only;
  if (flow.paused || flow.channel->is_closing()) return true;
  if (is_eager && !flow.needs_open) [[likely]] {
    if (write_run(flow, writer)) wrote = true;
  } else if (flow.rts_in_flight > kRtsBeforeRefill) {
    return true;
  }
  while (!flow.unsent.empty()) {
    const auto kind =
        is_eager && flow.unsent.front().traits == 0 ? wire::Kind::message : next_message(flow);
    if (!kind || flow.in_flight >= flow.window) return true;
    SendWqe& wqe = flow.unsent.front();
    wire::Message record = wqe.record;
    record.kind = *kind;
    record.stream = flow.stream;
    const uint32_t bytes = record.payload_bytes();
    if (writer.room() < sizeof(wire::Open) + sizeof(record) + bytes) return false;
    if (std::exchange(flow.needs_open, false)) writer.write(open_of(flow, wqe.sequence));
    if (bytes != 0 && !flow.sender.queue.copy_payload(wqe, writer.next() + sizeof(record))) {
      wqe.fail(IBV_WC_LOC_PROT_ERR);
      continue;
    }
    wqe.is_fast = false;
    wqe.record.kind = *kind;
    writer.write(record);
    writer.skip(bytes);
    wrote = true;
    (std::exchange(wqe.transmitted, true) ? counters_.resends : counters_.messages_sent).add();
    counters_.bytes_copied.add(bytes);
    if (record.kind == wire::Kind::rts) ++flow.rts_in_flight;
    ++flow.in_flight;
    flow.unacked.push_back(flow.unsent.pop_front());
  }
  return true;
}

// Deals with whatever stands before the flow's next message, and says how that is to be sent,
// unless it must wait.
std::optional<wire::Kind> FrameWriter::next_message(TxFlow& flow) {
  while (flow.state == TxFlow::State::open && !flow.unsent.empty()) {
    FrameChannel& channel = *flow.channel;
    if (flow.paused || flow.awaits_write || channel.is_closing() || !channel.is_open()) break;
    SendWqe& wqe = flow.unsent.front();
    const bool moves = channel.direct ? needs_new_admission(channel, wqe) : flow.needs_direct();
    // An Open, which follows a failure or a move, must not overtake a message that may be refused.
    if ((moves || (wqe.traits & (SendWqe::kFailed | SendWqe::kFenced)) != 0) &&
        flow.has_in_flight())
      break;
    if ((wqe.traits & SendWqe::kFailed) != 0) {
      flows_.fail_front(flow, wqe.status);
    } else if (moves) {
      if (channel.direct) scheduler_.close(channel);
      flows_.detach(flow);
      flows_.wait_for_channel(flow);
    } else if ((wqe.traits & SendWqe::kRdma) != 0) {
      // Hold RDMA until earlier sends are acknowledged, since they may be refused and resent.
      if (!flow.unacked.empty() || channel.ring.requests() == FrameRing::kMaxRequests) break;
      if (!post_rdma(flow)) break;
    } else if ((wqe.record.flags & wire::Message::kWritten) != 0) {
      if (flow.rts_in_flight == 0) return wire::Kind::message;
      break;
    } else if ((wqe.traits & SendWqe::kLarge) == 0 && flow.rts_in_flight == 0 &&
               !flow.rendezvous_only) {
      return wire::Kind::message;
    } else if (flow.rts_in_flight == wire::kMaxRts) {
      break;
    } else if (wqe.opcode == IBV_WR_SEND_WITH_INV && (channel.features & wire::kInvalidates) == 0) {
      wqe.fail(IBV_WC_REM_INV_REQ_ERR);
    } else if (const ibv_wc_status error = prepare_for(channel, flow.sender.queue, wqe)) {
      wqe.fail(error);
    } else {
      // Behind an RTS a small message goes by rendezvous too, which keeps the order.
      return wire::Kind::rts;
    }
  }
  return std::nullopt;
}

// Posts or fails the flow's first unsent WQE. Returns false if that must wait for its rkey.
bool FrameWriter::post_rdma(TxFlow& flow) {
  FrameChannel& channel = *flow.channel;
  SendWqe& wqe = flow.unsent.front();
  const unsigned needed = wqe.remote_access();
  const auto refuse = [&](ibv_wc_status status) { return wqe.fail(status), true; };
  channel.made_for_rdma = false;
  flow.peer.needs_frames = true;
  // Some devices ignore a queue pair's access flags, so the peer's are checked here as well.
  if (channel.access == wire::Answer::kWrongQkey) return refuse(IBV_WC_REM_INV_RD_REQ_ERR);
  if ((channel.access & needed) == 0) return refuse(IBV_WC_REM_ACCESS_ERR);
  if (const ibv_wc_status error = prepare_for(channel, flow.sender.queue, wqe))
    return refuse(error);
  const std::optional<uint32_t> rkey = rkey_for(channel, wqe);
  if (!rkey) return false;
  ibv_send_wr wr = wqe.to_wr(needed == IBV_ACCESS_REMOTE_WRITE ? IBV_WR_RDMA_WRITE : wqe.opcode);
  if (needed == IBV_ACCESS_REMOTE_ATOMIC) {
    wr.wr.atomic = {wqe.remote_address, wqe.compare_add, wqe.swap, *rkey};
  } else {
    wr.wr.rdma = {wqe.remote_address, *rkey};
  }
  // It may be this request that the device dislikes, so it is not tried again.
  if (!channel.ring.post_request(wr, WorkKind::rdma)) return refuse(IBV_WC_LOC_QP_OP_ERR);
  counters_.messages_sent.add();
  flow.awaits_write = wqe.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  flow.on_device.push_back(flow.unsent.pop_front());
  return true;
}

void FrameWriter::on_request_done(FrameChannel& channel, const ibv_wc& wc) {
  channel.ring.on_request_done();
  channel.heard = channel.carried = true;
  TxFlow* flow = channel.direct_flow();
  if (flow != nullptr && kind_of(wc) == WorkKind::rdma && !flow->on_device.empty()) {
    SendWqe& wqe = flow->on_device.pop_front();
    const bool has_immediate = wqe.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    if (has_immediate) flow->awaits_write = false;
    if (has_immediate && wc.status == IBV_WC_SUCCESS) {
      wqe.traits = 0;
      flow->unsent.push_front(wqe);
    } else {
      // Nobody knows whether a flushed request has run, so it is never tried again.
      scheduler_.complete(flow->order, wqe,
                          wc.status == IBV_WC_WR_FLUSH_ERR ? IBV_WC_RETRY_EXC_ERR : wc.status);
    }
    flow->deadline = flow->linger_until = kNever;
  } else if (flow != nullptr && flow->is_invalidating() && wc.status != IBV_WC_WR_FLUSH_ERR) {
    flow->unacked.front().status = wc.status;
  }
  if (wc.status != IBV_WC_SUCCESS) channel.fail_with(wc.status);
  if (!channel.is_open()) return;
  if (flow != nullptr && !flow->unsent.empty()) flows_.schedule(*flow);
  scheduler_.ready.push_back(channel);
}

}  // namespace verbshim
