#include "emul/transport/rx_flow_table.h"

#include "emul/srq/receive_run.h"

namespace verbshim {
namespace {

using Outcome = ReceiveQueue::Outcome;
using wire::Status;

// This is twice as long as a sender goes on resending what may have arrived.
constexpr auto kFlowLifetime = 30min;
constexpr size_t kMaxFlows = 1 << 18;
// A raw connection saves a large message a round trip, so that counts as this many short ones.
constexpr uint32_t kRendezvousWeight = 32;
constexpr uint32_t kMaxRawThreshold = 1 << 24;
constexpr uint32_t kMinEntriesForRaw = 4;

RxStream* stream_of(const FrameChannel& channel, const wire::Message& message) {
  return message.stream < channel.rx_streams.size() ? channel.rx_streams[message.stream].get()
                                                    : nullptr;
}

// Breaks any channel that the flow's sender has left and that holds receives, and says whether
// there is one. The flow waits for those, or its receives would complete out of posting order.
bool recall_receives(const RxFlow& flow) {
  bool found = false;
  for (const RxStream& stream : flow.streams) {
    if (stream.channel->rendezvous_rx.empty()) continue;
    stream.channel->fail("the peer has left it");
    found = true;
  }
  return found;
}

}  // namespace

RxEndpoint* RxFlowTable::find(wire::Service service, uint32_t number) const {
  const auto found = receivers_.find(key_of(service, number));
  return found != receivers_.end() ? found->second : nullptr;
}

void RxFlowTable::reset(RxEndpoint& receiver) {
  for (auto& [id, flow] : receiver.flows) {
    flow.streams.for_each([&](RxStream& stream) {
      unbind(stream);
      // A sender that has been stopped hears no second status, but comes back when resumed.
      stream.resume = stream.stop == Status::no_receive;
      refuse(stream, stream.stop == Status::ok ? wire::absent(receiver.service) : stream.stop);
    });
  }
  flow_count_ -= receiver.flows.size();
  receiver.flows.clear();
}

bool RxFlowTable::on_open(FrameChannel& channel, const wire::Open& open) {
  if (open.stream >= (channel.direct ? 1 : wire::kMaxStreams) || !channel.rendezvous_rx.empty() ||
      (channel.direct && channel.active)) {
    return false;
  }
  if (open.stream >= channel.rx_streams.size()) channel.rx_streams.resize(open.stream + 1);
  std::unique_ptr<RxStream>& owned = channel.rx_streams[open.stream];
  if (!owned) owned = std::make_unique<RxStream>();
  unbind(*owned);
  // A sender opens again after each refusal, so the memory is reused.
  std::destroy_at(owned.get());
  RxStream& stream = *std::construct_at(owned.get());
  stream.channel = &channel;
  stream.id = open.stream;
  stream.next = open.sequence;
  stream.recv_qpn = open.recv_qpn;

  RxEndpoint* receiver = find(open.service, open.target);
  if (receiver == nullptr || receiver->incarnation != open.target_incarnation ||
      (channel.direct && receiver != channel.target)) {
    refuse(stream, wire::absent(open.service));
  } else if (RxFlow* flow = find_flow(*receiver, open); flow == nullptr || recall_receives(*flow)) {
    refuse(stream, Status::busy);
  } else if (receiver->raw != nullptr) {
    // Messages may still complete on the raw channel, so the flow's sequence number must not move.
    wire::Open unmoved = open;
    unmoved.sequence = flow->expected;
    recall_(*receiver->raw);
    bind(stream, *flow, receiver->raw != nullptr ? unmoved : open);
    if (stream.stop == Status::ok) awaits_recall(stream);
  } else {
    bind(stream, *flow, open);
  }
  return true;
}

// Returns null if there is no room for another.
RxFlow* RxFlowTable::find_flow(RxEndpoint& receiver, const wire::Open& open) {
  if (const auto found = receiver.flows.find(open.flow); found != receiver.flows.end())
    return &found->second;
  for (; !unbound_.empty() && Clock::now() - unbound_.front().unbound_at > kFlowLifetime;
       --flow_count_) {
    unbound_.front().receiver->flows.erase(uint64_t{unbound_.front().id});
  }
  if (flow_count_ == kMaxFlows) return nullptr;
  RxFlow& flow = receiver.flows[open.flow];
  ++flow_count_;
  flow.id = open.flow;
  flow.receiver = &receiver;
  flow.expected = open.sequence;
  return &flow;
}

void RxFlowTable::bind(RxStream& stream, RxFlow& flow, const wire::Open& open) {
  RxEndpoint& receiver = *flow.receiver;
  List<RxFlow, Unbound>::remove(flow);
  flow.streams.push_back(stream);
  stream.receiver = &receiver;
  stream.flow = &flow;
  stream.admission = receiver.admit(open.recv_qpn, open.source);
  stream.completion.opcode = IBV_WC_RECV;
  stream.completion.qp_num = stream.admission.qp_num;
  stream.completion.src_qp = open.source;
  if (receiver.service == wire::Service::rd) {
    stream.completion.byte_len = kGrhBytes;
    stream.completion.wc_flags = IBV_WC_GRH;
    if (stream.channel->route.is_infiniband) {
      stream.completion.slid = stream.channel->way.dlid;
      stream.completion.sl = stream.channel->way.sl;
    }
  }
  if (receiver.replies != nullptr) {
    tx_flows_.learn(*receiver.replies, {stream.channel->route.remote, open.source},
                    open.source_incarnation, stream.channel->peer_pool);
  }
  // The sender has given up on whatever it skips.
  if (wire::precedes(flow.expected, open.sequence)) flow.expected = open.sequence;
  if (wire::precedes(flow.refused_sequence, open.sequence)) flow.refusal = Status::ok;
  // The stream's first message opens its fast path, or hears of an earlier refusal.
  if (stream.admission.status != Status::ok && flow.refusal == Status::ok)
    refuse(stream, stream.admission.status);
}

void RxFlowTable::unbind(RxStream& stream) {
  List<RxStream, Starved>::remove(stream);
  List<RxStream, OfFlow>::remove(stream);
  stream.receiver = nullptr;
  RxFlow* flow = std::exchange(stream.flow, nullptr);
  if (flow == nullptr) return;
  stream.next = flow->expected;
  if (!flow->streams.empty()) return;
  flow->unbound_at = Clock::now();
  unbound_.push_back(*flow);
}

bool RxFlowTable::deliver_run(FrameChannel& channel, wire::Reader& reader) {
  wire::Message message{};
  if (!reader.peek(message) || message.flags != 0 || channel.direct) return false;
  RxStream* stream = stream_of(channel, message);
  if (stream == nullptr || message.qkey != stream->fast_qkey ||
      stream->next != stream->flow->expected || !stream->admission.is_current() ||
      stream->receiver->raw != nullptr) {
    return false;
  }

  const wire::Message first = message;
  CompletionQueue& cq = stream->receiver->cq;
  PollOutput& output = *scheduler_.output;
  const uint32_t header = stream->completion.byte_len;
  ibv_wc wc = stream->completion;
  wire::Reader rest = reader;
  uint32_t count = 0;
  ReceiveQueue::Run run(stream->receiver->queue);
  do {
    const size_t length = message.length;
    if (sizeof(message) + length > rest.left()) break;
    wc.byte_len = static_cast<uint32_t>(header + length);
    std::byte* to = nullptr;
    if (!run.take(wc.byte_len, wc.wr_id, to)) break;
    if (header != 0) memcpy(to, channel.grh.data(), kGrhBytes);
    memcpy(to + header, rest.skip(sizeof(message) + length) + sizeof(message), length);
    cq.emit(output, wc, Solicited::no);
    ++count;
  } while (rest.peek(message) && message.follows(first));
  if (count == 0) return false;

  counters_.messages_received.add(count);
  counters_.bytes_copied.add(reader.left() - rest.left() - count * sizeof(message));
  reader = rest;
  stream->flow->expected = stream->next += count;
  stream->window = run.left();
  channel.acks_due.push_back(*stream);
  note_steadiness(*stream, count == 1 ? 1 : 0);
  return true;
}

bool RxFlowTable::on_message(FrameChannel& channel, const wire::Message& message,
                             std::span<const std::byte> payload) {
  if (stream_of(channel, message) == nullptr || channel.raw) return false;
  RxStream& stream = *stream_of(channel, message);
  if (stream.stop != Status::ok) return true;
  const uint32_t sequence = stream.next++;
  if (!admits(stream, message, sequence) || awaits_recall(stream)) return true;

  RxEndpoint& receiver = *stream.receiver;
  ibv_wc wc = stream.completion;
  wc.byte_len += message.length;
  ReceiveQueue::Arrival arrival{
      receiver.cq, wc, receiver.service == wire::Service::rd ? channel.grh.data() : nullptr,
      (message.flags & wire::Message::kSolicited) != 0 ? Solicited::yes : Solicited::no};
  if ((message.flags & wire::Message::kImmediate) != 0) {
    wc.wc_flags |= IBV_WC_WITH_IMM;
    wc.imm_data = message.immediate;
  }
  if ((message.flags & wire::Message::kWritten) != 0) {
    if (message.kind == wire::Kind::rts) return false;
    wc.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
    wc.byte_len = message.length;
    wc.wc_flags &= ~IBV_WC_GRH;
    arrival.grh = nullptr;
  }
  if (message.kind == wire::Kind::rts) return on_rts(stream, message.length, arrival, sequence);
  if (!channel.rendezvous_rx.empty()) return false;

  channel.rendezvous_rx.note_eager_message();
  const Outcome outcome =
      receiver.queue.deliver(arrival, payload, engine_, *scheduler_.output, stream.window);
  if (outcome != Outcome::done) {
    refuse(stream, outcome);
    return true;
  }
  ++stream.flow->expected;
  counters_.messages_received.add();
  counters_.bytes_copied.add(payload.size());
  channel.acks_due.push_back(stream);
  note_steadiness(stream, 1);
  return true;
}

// Returns whether a raw channel still has the receive queue. The stream is then resumed later.
bool RxFlowTable::awaits_recall(RxStream& stream) {
  if (stream.receiver->raw != nullptr) recall_(*stream.receiver->raw);
  if (stream.receiver->raw == nullptr) return false;
  starved_.push_back(stream);
  refuse(stream, Status::busy);
  return true;
}

// A weight of zero is for messages that have gained from sharing a frame.
inline void RxFlowTable::note_steadiness(RxStream& stream, uint32_t weight) {
  RxEndpoint& receiver = *stream.receiver;
  if (std::exchange(receiver.steady_flow, stream.flow) != stream.flow || weight == 0) {
    receiver.steadiness = 0;
    return;
  }
  receiver.steadiness += weight;
  if (receiver.steadiness >= receiver.raw_threshold) [[unlikely]] {
    offer_raw(stream);
  }
}

// Each offer that comes to nothing makes the next one rarer.
void RxFlowTable::offer_raw(RxStream& stream) {
  RxEndpoint& receiver = *stream.receiver;
  receiver.steadiness = 0;
  receiver.raw_threshold = std::min(4 * receiver.raw_threshold, kMaxRawThreshold);
  stream.offers_raw = (stream.channel->features & wire::kRaw) != 0 && stream.admission.is_local &&
                      stream.window >= kMinEntriesForRaw &&
                      engine_.ctx().capabilities.acks_mean_delivery();
}

// Returns whether the message is new and may take a receive.
inline bool RxFlowTable::admits(RxStream& stream, const wire::Message& message, uint32_t sequence) {
  const RxFlow& flow = *stream.flow;
  if (wire::precedes(sequence, flow.expected)) {
    stream.channel->acks_due.push_back(stream);  // It arrived before; only its ack was lost.
    return false;
  }
  Admission& admission = stream.admission;
  if (!admission.is_current())
    admission = stream.receiver->admit(stream.recv_qpn, stream.completion.src_qp);
  if (flow.refusal != Status::ok && sequence == flow.refused_sequence) {
    refuse(stream, flow.refusal);
  } else if (admission.status != Status::ok) {
    refuse(stream, admission.status);
  } else if (message.qkey != admission.qkey) {
    refuse(stream, Status::wrong_qkey);
  } else if (flow.refusal == Status::ok) {
    stream.fast_qkey = admission.qkey;
  }
  return stream.stop == Status::ok;
}

bool RxFlowTable::on_rts(RxStream& stream, uint32_t length, const ReceiveQueue::Arrival& arrival,
                         uint32_t sequence) {
  FrameChannel& channel = *stream.channel;
  if (channel.rendezvous_rx.receives().full()) return false;
  if (!channel.is_open()) {
    stream.halt(Status::busy);
    return true;
  }
  ReceiveQueue& queue = stream.receiver->queue;
  RendezvousRx::Receive receive;  // NOLINT(cppcoreguidelines-pro-type-member-init): an output.
  Loan payload;                   // NOLINT(cppcoreguidelines-pro-type-member-init): an output.
  const Outcome outcome =
      queue.borrow(arrival, length, engine_, *scheduler_.output, receive.loan, payload);
  if (outcome != Outcome::done) {
    refuse(stream, outcome);
    return true;
  }
  arrival.wc.wr_id = receive.loan.receive.wr_id;
  receive.stream = &stream;
  receive.completion = arrival.wc;
  receive.sequence = sequence;
  receive.length = length;
  receive.solicited = arrival.solicited;
  const std::span sges(payload.sges.data(), payload.receive.sge_count);
  if (sges.size() > channel.rendezvous_rx.max_sge() ||
      (channel.ring.keys && channel.ring.keys->translate(sges) == nullptr)) {
    arrival.wc = failed_completion(arrival.wc.wr_id, IBV_WC_LOC_QP_OP_ERR, arrival.wc.qp_num);
    queue.settle(arrival, *scheduler_.output);
    refuse(stream, Outcome::bad_memory);
  } else if (channel.rendezvous_rx.post(channel.ring, receive, payload)) {
    channel.must_send = true;
  } else {
    queue.give_back(receive.loan);
    stream.halt(Status::busy);
    channel.fail("the device refused a receive");
  }
  return true;
}

bool RxFlowTable::on_payload(FrameChannel& channel, const ibv_wc& wc) {
  const auto& receives = channel.rendezvous_rx.receives();
  const RendezvousRx::Receive& receive = receives.front();
  if (wc.byte_len != receive.length || channel.rendezvous_rx.announced() == 0) return false;
  RxStream& stream = *receive.stream;
  ReceiveQueue& queue = stream.receiver->queue;
  if (receive.sequence == stream.flow->expected) {
    ++stream.flow->expected;
    counters_.messages_received.add();
    ibv_wc completion = receive.completion;
    // Soft-RoCE sets the kernel's own bit for this, which otherwise means nothing on RC.
    if ((wc.wc_flags & (IBV_WC_WITH_INV | IBV_WC_IP_CSUM_OK)) != 0 && wc.invalidated_rkey != 0) {
      completion.wc_flags |= IBV_WC_WITH_INV;
      completion.invalidated_rkey = wc.invalidated_rkey;
    }
    const uint32_t left = queue.settle(
        {stream.receiver->cq, completion, nullptr, receive.solicited}, *scheduler_.output);
    stream.window = left + receives.size() - 1;
    note_steadiness(stream, kRendezvousWeight);
  } else {
    queue.give_back(receive.loan);
  }
  channel.rendezvous_rx.pop_front();
  channel.ring.take_payload();
  channel.carried = true;
  channel.acks_due.push_back(stream);
  // The sender refills its RTSs by halves.
  if (receives.size() % (wire::kMaxRts / 2) == 0) channel.must_send = true;
  return true;
}

void RxFlowTable::on_channel_lost(FrameChannel& channel) {
  const bool held_receives = !channel.rendezvous_rx.empty();
  channel.rendezvous_rx.give_back();
  unbind_all(channel);
  channel.rx_streams.clear();
  if (held_receives) resume_starved(false);
}

void RxFlowTable::unbind_all(FrameChannel& channel) {
  for (const std::unique_ptr<RxStream>& stream : channel.rx_streams) {
    if (stream) unbind(*stream);
  }
}

void RxFlowTable::resume_starved(bool all) {
  starved_.for_each([&](RxStream& stream) {
    if (stream.receiver->raw != nullptr && !all) return;
    if (!all && (stream.window = stream.receiver->queue.available(engine_)) == 0) return;
    List<RxStream, Starved>::remove(stream);
    stream.resume = true;
    refuse(stream, stream.stop);
  });
}

void RxFlowTable::refuse(RxStream& stream, Status status) {
  stream.halt(status);
  stream.channel->acks_due.push_back(stream);
  stream.channel->must_send = true;
  scheduler_.ready.push_back(*stream.channel);
}

void RxFlowTable::refuse(RxStream& stream, Outcome outcome) {
  if (outcome == Outcome::out_of_reach) return refuse(stream, Status::needs_direct);
  if (outcome == Outcome::empty) {
    starved_.push_back(stream);
    return refuse(stream, Status::no_receive);
  }
  // The message has used up a receive. If this ack is lost, the resend must not take another.
  RxFlow& flow = *stream.flow;
  flow.refusal = outcome == Outcome::too_long ? Status::too_long : Status::bad_memory;
  flow.refused_sequence = stream.next - 1;
  for (RxStream& each : flow.streams) each.fast_qkey = RxStream::kNoFastPath;
  refuse(stream, flow.refusal);
  stream.receiver->note_bad_receive(stream.recv_qpn);
}

}  // namespace verbshim
