#include "emul/transport/transport.h"

#include "common/log.h"

namespace verbshim {

// Hands each record of a frame to the part that it is for.
class Transport::RecordVisitor {
 public:
  Transport& transport;
  FrameChannel& channel;
  bool has_data = false;

  bool take_run(wire::Reader& reader) {
    has_data = true;
    return transport.rx_flows.deliver_run(channel, reader);
  }
  bool on(const wire::Message& message, std::span<const std::byte> payload) {
    has_data = true;
    return transport.rx_flows.on_message(channel, message, payload);
  }
  bool on(const wire::Ack& ack) { return transport.tx_flows.on_ack(channel, ack); }
  [[gnu::noinline]] bool on(const wire::Open& open) {
    if (transport.paths.find(channel.route) != nullptr) transport.on_open_(channel, open);
    return transport.rx_flows.on_open(channel, open);
  }
  bool on(const wire::Cts& cts) { return channel.rendezvous_tx.on_cts(channel.ring, cts); }
  bool on(wire::Extension extension, std::span<const std::byte> body) {
    return channel.version >= 2 &&
           transport.on_extension(channel, extension.kind, wire::Reader(body));
  }
};

Transport::Transport(Engine& engine, TxFlowTable::FindChannel find_channel, OnOpen on_open)
    : housekeeping([&engine] { engine.wake_background(); }),
      scheduler(engine.polling(), housekeeping),
      ud(engine.ctx().device, engine.counters(), scheduler),
      paths(engine.ctx().options),
      tx_flows(engine.ctx(), housekeeping, scheduler, ud, datagram_peers, paths,
               std::move(find_channel)),
      writer(engine, scheduler, tx_flows),
      rx_flows(engine, scheduler, tx_flows,
               [this](FrameChannel& raw) { raw_receiver.recall(raw); }),
      raw_sender(engine, scheduler, tx_flows),
      raw_receiver(engine, housekeeping, scheduler, rx_flows),
      datagrams(engine, housekeeping, datagram_peers, tx_flows, rx_flows),
      engine_(engine),
      on_open_(std::move(on_open)) {
  scheduler.output = &no_output_;
}

// This and the next return false if the record breaks the protocol. One of an unknown kind, or of a
// feature that the channel lacks, is skipped.
bool Transport::on_extension(FrameChannel& channel, wire::Kind kind, wire::Reader body) {
  if (kind == wire::Kind::raw_offer && (channel.features & wire::kRaw) != 0) {
    wire::RawOffer offer{};
    if (!body.read(offer)) return false;
    tx_flows.on_raw_offer(channel, offer);
  }
  if (kind == wire::Kind::datagram_port && (channel.features & wire::kDatagrams) != 0) {
    wire::DatagramPort port{};
    if (!body.read(port)) return false;
    if (auto* peer = datagram_peers.record_of(channel.peer_pool, channel.route)) {
      peer->qp_num = port.qp_num;
      channel.peer_takes_datagrams = true;
      housekeeping.request();
    }
  }
  return (channel.features & wire::kStandby) == 0 || on_standby_extension(channel, kind, body);
}

bool Transport::on_standby_extension(FrameChannel& channel, wire::Kind kind, wire::Reader body) {
  // A peer that keeps to one query at a time never makes this many bytes wait.
  constexpr size_t kMaxUnsentBytes = 1 << 20;
  wire::Key key{};
  switch (kind) {
    case wire::Kind::standby_addresses: {
      wire::StandbyAddresses named{};
      housekeeping.request();
      return body.read(named) && paths.on_addresses(channel, named);
    }
    case wire::Kind::key_query:
      if (!body.read(key) || channel.active || !channel.ring.keys || !channel.allows_rdma() ||
          channel.unsent_extensions() > kMaxUnsentBytes) {
        return false;
      }
      if (const auto answer = channel.ring.keys->answer(key.rkey))
        channel.add_extension(wire::Kind::key_answer, *answer);
      return true;
    case wire::Kind::key_answer: {
      wire::KeyAnswer answer{};
      if (!body.read(answer) || !channel.remote_keys || !channel.remote_keys->on_answer(answer))
        return false;
      if (TxFlow* flow = channel.direct_flow()) tx_flows.schedule(*flow);
      return true;
    }
    case wire::Kind::key_revoked:
      if (!body.read(key) || !channel.remote_keys) return false;
      channel.remote_keys->forget(key.rkey);
      return true;
    default:
      return true;
  }
}

void Transport::transmit_now(bool flush_acks) {
  // Retiring WQEs may release others, and sending may fail some.
  for (;;) {
    while (!scheduler.ready.empty()) {
      FrameChannel& channel = scheduler.ready.pop_front();
      channel.raw ? raw_sender.send(channel) : writer.send(channel, flush_acks);
    }
    if (scheduler.has_unconnected_flows) [[unlikely]] {
      if (!ud.ready.empty()) ud.send();
      if (!datagram_peers.ready.empty()) datagrams.send();
      if (!scheduler.ready.empty()) continue;
    }
    if (scheduler.completed.empty()) return;
    CompletionOrder& order = scheduler.completed.pop_front();
    TxEndpoint& sender = order.sender;
    const ibv_wc_status error =
        sender.queue.retire(order, sender.number, *scheduler.output, sender.stops_on_error);
    if (sender.stops_on_error) sender.retired(error);
  }
}

void Transport::on_completion(FrameChannel& channel, const ibv_wc& wc) {
  const WorkKind work = kind_of(wc);
  if (work > WorkKind::frame) {
    if (work == WorkKind::raw_receive) return raw_receiver.on_completion(channel, wc);
    work == WorkKind::raw_send ? raw_sender.on_completion(channel, wc)
                               : writer.on_request_done(channel, wc);
    // A broken channel is destroyed once the device has said how its requests ended.
    if (channel.is_broken() && channel.ring.requests() == 0) housekeeping.request();
    return;
  }
  if (wc.status != IBV_WC_SUCCESS) {
    (wc.status == IBV_WC_WR_FLUSH_ERR ? channel.flushed : channel.had_error) = true;
    // On iWARP a rejection flushes the queue pair, and the event that says why may come later.
    if (!channel.active || channel.state() != FrameChannel::State::connecting)
      channel.fail_with(wc.status);
  } else if (work == WorkKind::receive) {
    on_receive(channel, wc);
  } else {
    const bool was_blocked = !channel.ring.has_free_frame();
    if (channel.ring.on_frames_done(count_of(wc))) scheduler.offer_frames(*channel.ring.slab());
    if (was_blocked || channel.is_closing()) scheduler.ready.push_back(channel);
  }
  if (index_of(wc) == FrameSrq::kIndex) channel.ring.srq()->post(count_of(wc));
}

inline void Transport::on_receive(FrameChannel& channel, const ibv_wc& wc) try {
  if (channel.distrusted) return;
  channel.heard = true;
  if (wc.opcode != IBV_WC_RECV ||
      !(channel.rendezvous_rx.is_next(channel.ring) ? rx_flows.on_payload(channel, wc)
                                                    : on_frame(channel, wc))) {
    return distrust(channel);
  }
  if (channel.raw && !channel.active) [[unlikely]] {
    return raw_receiver.begin(channel);
  }
  // Usually there is only an ack to send, and that waits for a reply to ride on.
  if (channel.direct || channel.is_closing() || !channel.ready.empty() || channel.is_frame_due()) {
    scheduler.ready.push_back(channel);
  } else if (!channel.acks_due.empty()) {
    scheduler.delay_ack(channel);
  }
} catch (const std::exception&) {
  // The peer sends it all again on another channel.
  channel.distrusted = true;
  channel.fail("there was no memory for a flow");
}

// Returns false if the frame breaks the protocol.
inline bool Transport::on_frame(FrameChannel& channel, const ibv_wc& wc) {
  FrameRing& ring = channel.ring;
  wire::Reader reader({ring.take_frame(wc), std::min(wc.byte_len, wire::kFrameBytes)});
  wire::FrameHeader header{};
  RecordVisitor visitor{*this, channel};
  if (!reader.read(header) || !ring.take_credit(header.posted) ||
      !wire::for_each_record(reader, visitor))
    return false;
  channel.data_answered = header.data_seen;
  if (visitor.has_data) {
    ++channel.data_seen;
    // A full frame shows that messages have queued, also where each frame is answered at once.
    if ((++channel.data_unanswered > 1 || wc.byte_len > wire::kMaxEager / 2) && !channel.had_burst)
        [[unlikely]] {
      channel.had_burst = true;
      if (ring.depth() != wire::kMaxDepth) housekeeping.request();
    }
    channel.carried = true;
  }
  if (header.flags != 0) [[unlikely]] {
    channel.peer_flags |= header.flags;
    if ((header.flags & wire::FrameHeader::kPing) != 0) channel.must_send = true;
    if ((header.flags & wire::FrameHeader::kClosing) != 0) scheduler.close(channel);
  }
  if (channel.is_open() &&
      !(!channel.direct && ring.frames_posted() + 1 == ring.depth() ? ring.post_frame_receive()
                                                                    : replenish(channel))) {
    channel.fail("the device refused a receive");
  }
  return true;
}

bool Transport::replenish(FrameChannel& channel) {
  if (channel.raw) return true;
  // Only the peer's frames can use up receives that are no longer wanted.
  if (channel.ring.frames_posted() > channel.ring.depth()) scheduler.ping(channel);
  return channel.rendezvous_rx.replenish(channel.ring);
}

void Transport::distrust(FrameChannel& channel) {
  channel.distrusted = true;
  if (channel.is_open()) {
    log(LogLevel::warn, "%s: %s broke the protocol, and was disconnected",
        engine_.ctx().device.name(), channel.path.route.remote.text().c_str());
  }
  channel.fail(nullptr);
}

}  // namespace verbshim
