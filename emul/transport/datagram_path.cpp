#include "emul/transport/datagram_path.h"

namespace verbshim {
namespace {

constexpr uint32_t kWindow = 32;  // Messages of one flow in flight.
constexpr uint32_t kSendsKeptForAcks = DatagramSocket::kSends / 4;
constexpr Clock::duration kMinRetransmission = 10ms;
constexpr Clock::duration kMaxRetransmission = 500ms;
constexpr auto kTick = 10ms;
// The timer goes on for a while, so that steady traffic never has to wake the background thread.
constexpr auto kTicksAfterTraffic = 1s;
constexpr uint8_t kMaxTimeouts = 5;
constexpr uint8_t kRoomyAcksBeforeConnecting = 64;
constexpr int kTimeoutsOfLinger = 32;

}  // namespace

Clock::duration DatagramPath::timeout() const {
  return std::clamp(3 * round_trip_, kMinRetransmission, kMaxRetransmission);
}

void DatagramPath::restart_timer(TxFlow& flow, Time now) {
  flow.since = now;
  flow.retry_at = now + timeout() * (1 << flow.stalls) + housekeeping_.jitter(kTick);
}

void DatagramPath::send() {
  while (!peers_.ready.empty() && socket->free_sends() > kSendsKeptForAcks) {
    TxFlow& flow = peers_.ready.pop_front();
    // After a time-out one datagram finds out whether the way is clear.
    if (flow.unsent.empty() || flow.in_flight >= (flow.stalls == 0 ? kWindow : 1)) continue;
    if (DatagramPeers::fits(*flow.datagram_peer, flow.unsent.front())) {
      send_datagram(flow);
      peers_.ready.push_back(flow);
    } else {
      tx_flows_.move_to_connection(flow);
    }
  }
}

void DatagramPath::send_datagram(TxFlow& flow) {
  DatagramPeer& peer = *flow.datagram_peer;
  const bool was_idle = flow.unacked.empty();
  const wire::Datagram head{peer.pair,
                            flow.peer.flow_id,
                            flow.unsent.front().sequence,
                            wire::Kind::message,
                            wire::Status::ok,
                            0,
                            0};
  std::byte* const start = socket->next_send();
  wire::Writer writer(start, peer.max_bytes, 0);
  writer.write(head);
  writer.write(open_of(flow, was_idle ? head.sequence : flow.unacked.front().sequence));
  const uint32_t in_flight_before = flow.in_flight;
  while (!flow.unsent.empty() && flow.in_flight < kWindow) {
    SendWqe& wqe = flow.unsent.front();
    if (wqe.traits != 0 || writer.room() < sizeof(wire::Message) + wqe.record.length) break;
    if (!flow.sender.queue.copy_payload(wqe, writer.next() + sizeof(wire::Message))) {
      wqe.fail(IBV_WC_LOC_PROT_ERR);
      break;
    }
    wqe.is_fast = false;
    wqe.record.kind = wire::Kind::message;
    writer.write(wqe.record);
    writer.skip(wqe.record.length);
    (std::exchange(wqe.transmitted, true) ? counters_.resends : counters_.messages_sent).add();
    counters_.bytes_copied.add(wqe.record.length);
    ++flow.in_flight;
    flow.unacked.push_back(flow.unsent.pop_front());
  }
  if (flow.in_flight == in_flight_before) return;
  socket->send(writer.size(), peer.ah.get(), peer.qp_num);
  if (!was_idle) return;
  restart_timer(flow, last_sent_ = Clock::now());
  if (!std::exchange(is_ticking_, true)) housekeeping_.request();
}

void DatagramPath::on_completion(const ibv_wc& wc) {
  if (!peers_.is_usable) return;
  const bool is_receive = kind_of(wc) == WorkKind::datagram_receive;
  // A stranger's long datagram fails only its receive, on most devices.
  if (wc.status == IBV_WC_WR_FLUSH_ERR || (wc.status != IBV_WC_SUCCESS && !is_receive)) {
    return on_socket_failure();
  }
  if (!is_receive) return socket->on_sent(wc);
  // If there is no memory for a flow, the peer sends it again.
  if (wc.status == IBV_WC_SUCCESS)
    attempt([&] { on_datagram(socket->datagram_of(wc), wc.src_qp); });
  socket->post_receive(count_of(wc));
}

void DatagramPath::on_socket_failure() {
  peers_.is_usable = false;
  while (!peers_.flows.empty()) tx_flows_.move_to_connection(*peers_.flows.begin()->second);
}

void DatagramPath::on_datagram(std::span<const std::byte> bytes, uint32_t source_qp) {
  wire::Reader reader(bytes);
  wire::Datagram head{};
  DatagramPeer* peer = reader.read(head) ? peers_.find(head.pair) : nullptr;
  if (peer == nullptr || !peer->ah) return;
  peer->age = 0;
  peer->qp_num = source_qp;
  if (head.kind == wire::Kind::ack) on_ack(*peer, head);
  if (head.kind == wire::Kind::message) on_data(*peer, head, reader);
}

void DatagramPath::on_data(DatagramPeer& peer, const wire::Datagram& head, wire::Reader reader) {
  wire::Open open{};
  if (!reader.read(open) || open.stream != 0) return;
  arrival_.route = peer.route;
  arrival_.way = peer.way;
  arrival_.grh = peer.grh;
  arrival_.peer_pool = peer.pool;
  const ScopeExit unbind([this] { rx_flows_.unbind_all(arrival_); });
  rx_flows_.on_open(arrival_, open);
  RxStream& stream = *arrival_.rx_streams.front();
  // After a gap the sender has to go back.
  if (stream.flow != nullptr && !wire::precedes(stream.flow->expected, head.sequence)) {
    stream.next = head.sequence;
    wire::Message message{};
    while (reader.read(message) && message.kind == wire::Kind::message &&
           (message.flags & wire::Message::kWritten) == 0 && message.length <= reader.left()) {
      message.stream = 0;
      rx_flows_.on_message(arrival_, message, {reader.skip(message.length), message.length});
    }
  }
  acks_owed_until_ = Clock::now() + kTimeoutsOfLinger * kMinRetransmission;
  if (socket->free_sends() == 0) return;
  const wire::Datagram ack{peer.pair,
                           open.flow,
                           stream.flow != nullptr ? stream.flow->expected : open.sequence,
                           wire::Kind::ack,
                           stream.stop,
                           static_cast<uint8_t>(has_room),
                           0};
  memcpy(socket->next_send(), &ack, sizeof(ack));
  socket->send(sizeof(ack), peer.ah.get(), peer.qp_num);
}

void DatagramPath::on_ack(const DatagramPeer& peer, const wire::Datagram& head) {
  const auto found = peers_.flows.find(head.flow);
  if (found == peers_.flows.end() || found->second->datagram_peer != &peer) return;
  TxFlow& flow = *found->second;
  // A late ack may cover what has been taken back for sending again.
  while (!flow.unsent.empty() && flow.unsent.front().transmitted &&
         flow.unsent.front().traits == 0 &&
         wire::precedes(flow.unsent.front().sequence, head.sequence)) {
    flow.unsent.front().record.kind = wire::Kind::message;
    flow.unacked.push_back(flow.unsent.pop_front());
    ++flow.in_flight;
  }
  const bool was_first_try = flow.stalls == 0;
  if (tx_flows_.acknowledge(flow, head.sequence)) {
    const Time now = Clock::now();
    // After a time-out the true figure is unknown, and at least as long as that was.
    round_trip_ += ((was_first_try ? now - flow.since : timeout() / 2) - round_trip_) / 8;
    restart_timer(flow, now);
  }
  flow.roomy_acks = has_room && head.has_room != 0 ? flow.roomy_acks + 1 : 0;
  const bool is_passing =
      head.status == wire::Status::no_receive || head.status == wire::Status::busy;
  const bool can_wait =
      head.status == wire::Status::ok ||
      (is_passing && flow.sender.timeout_for(head.status, 0) == Clock::duration::max());
  if (!can_wait || flow.roomy_acks == kRoomyAcksBeforeConnecting) {
    return tx_flows_.move_to_connection(flow);
  }
  if (!flow.unsent.empty()) peers_.ready.push_back(flow);
}

void DatagramPath::check_timers(Time now) {
  if (!is_ticking_) return;
  is_ticking_ = now - last_sent_ < kTicksAfterTraffic;
  for (auto next = peers_.flows.begin(); next != peers_.flows.end();) {
    TxFlow& flow = *next++->second;
    if (flow.unacked.empty()) continue;
    is_ticking_ = true;
    if (now < flow.retry_at) continue;
    if (++flow.stalls > kMaxTimeouts) {
      tx_flows_.move_to_connection(flow);
      continue;
    }
    TxFlowTable::rewind(flow);
    peers_.ready.push_back(flow);
  }
  if (is_ticking_) housekeeping_.schedule(now + kTick);
}

}  // namespace verbshim
