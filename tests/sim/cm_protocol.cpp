// What the kernels' connection managers say to each other, and the events that follow.

#include <sys/eventfd.h>

#include "tests/sim/cm.h"

namespace sim {
namespace {

using State = CmId::State;

constexpr int sidr_unsupported = 1;
constexpr int sidr_reject = 2;
constexpr int no_listener = 8;
constexpr int stale_connection = 10;
constexpr int consumer_reject = 28;
constexpr std::chrono::milliseconds resend_interval{100};
constexpr int resends = 20;
constexpr uint8_t iwarp_timeout = 16;  // Stands for TCP's, at about 2 s.

CmId* find_id(uint64_t serial) {
  const auto found = cm().ids.find(serial);
  return found != cm().ids.end() ? found->second.get() : nullptr;
}

void close_with(CmId& id, rdma_cm_event_type type, int status = 0) {
  id.state = State::closed;
  queue_event(id, type, status);
}

void time_out(uint64_t serial) {
  CmId* id = find_id(serial);
  if (id == nullptr) return;
  if (id->state == State::connecting || id->state == State::accepted) {
    close_with(*id, RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT);
  } else if (id->state == State::disconnecting) {
    close_with(*id, RDMA_CM_EVENT_DISCONNECTED, -ETIMEDOUT);
  }
}

struct Message {
  Host* from;
  Host* to;
  uint64_t sender;
  std::function<void()> arrive;
  int tries = 0;
  uint64_t resets = network().resets;

  void operator()() {
    if (resets != network().resets) return;
    count_step();
    if (reachable(*from, *to)) {
      arrive();
    } else if (++tries == resends) {
      time_out(sender);
    } else {
      after(resend_interval, *this);
    }
  }
};

void send(const CmId& id, std::function<void()> arrive) {
  Message message{id.host, id.peer_host, id.serial, std::move(arrive)};
  if (chance(network().faults.delayed) || chance(network().faults.loss)) {
    after(random_delay(), std::move(message));
  } else {
    message();
  }
}

Offer make_offer(const CmId& id, const void* data, size_t length, size_t padded) {
  const auto* bytes = static_cast<const uint8_t*>(data);
  Offer offer{id.serial, id.param, Bytes(bytes, bytes + length)};
  if (!is_iwarp()) offer.data.resize(padded);
  return offer;
}

void attach(CmEvent& event, const Offer& offer) {
  event.data = offer.data;
  rdma_conn_param& param = event.param.conn;
  param = offer.param;
  std::swap(param.responder_resources, param.initiator_depth);
  param.private_data = event.data.empty() ? nullptr : event.data.data();
  param.private_data_len = event.data.size();
}

Qp* iwarp_qp(const CmId& id) {
  const auto found = id.host->qps.find(id.param.qp_num);
  return found != id.host->qps.end() ? found->second : nullptr;
}

void reject_arrives(uint64_t serial, int reason, const Offer& offer) {
  CmId* id = find_id(serial);
  if (id == nullptr || id->state < State::connecting || id->state > State::replied) return;
  // The queue pair fails with its TCP connection.
  if (is_iwarp() && id->state == State::connecting && reason != no_listener) {
    if (Qp* qp = iwarp_qp(*id)) fail(*qp);
  }
  if (is_iwarp()) reason = reason == no_listener ? -ECONNREFUSED : -ECONNRESET;
  const bool is_sidr = id->ps == RDMA_PS_UDP;
  if (is_sidr) reason = reason == no_listener ? sidr_unsupported : sidr_reject;
  id->state = State::closed;
  attach(queue_event(*id, is_sidr ? RDMA_CM_EVENT_UNREACHABLE : RDMA_CM_EVENT_REJECTED, reason),
         offer);
}

void connect_iwarp_qp(CmId& id) {
  Qp* qp = iwarp_qp(id);
  if (qp == nullptr || qp->attr.qp_state == IBV_QPS_ERR) {
    send_disconnect(id);
    return;
  }
  qp->iwarp_cm_id = id.serial;
  qp->peer_host = id.peer_host;
  qp->attr.qp_state = IBV_QPS_RTS;
  qp->attr.dest_qp_num = id.peer.param.qp_num;
  qp->attr.max_dest_rd_atomic = id.param.responder_resources;
  qp->attr.timeout = iwarp_timeout;
  qp->attr.retry_cnt = 7;
}

void close_iwarp_end(CmId& id) {
  close_with(id, RDMA_CM_EVENT_DISCONNECTED);
  Qp* qp = iwarp_qp(id);
  if (qp == nullptr || qp->iwarp_cm_id != id.serial) return;
  qp->iwarp_cm_id = 0;
  fail(*qp);
}

void disconnect_arrives(uint64_t serial) {
  CmId* id = find_id(serial);
  if (id == nullptr || id->state < State::connecting || id->state == State::closed) return;
  if (is_iwarp()) {
    close_iwarp_end(*id);
  } else {
    close_with(*id, RDMA_CM_EVENT_DISCONNECTED);
  }
}

// As cma.c does, this takes the head of any request's private data for an IP header, unless that
// has version 0 and names no IP version. A SIDR request has no GID by which a listener on every GID
// could be given a device.
bool hears(const CmId& listener, const CmId& from, const Offer& offer) {
  if (listener.state != State::listening || uses_gids(listener) != uses_gids(from)) return false;
  if (!uses_gids(from)) {
    return !listener.only_its_family ||
           listener.route.addr.src_addr.sa_family == from.route.addr.dst_addr.sa_family;
  }
  const int ip_version = offer.data[1] >> 4;
  return offer.data[0] == 0 && ip_version != 4 && ip_version != 6 &&
         (from.ps != RDMA_PS_UDP || listener.verbs != nullptr);
}

void request_arrives(const CmId& from, const Offer& offer) {
  const rdma_addr& address = from.route.addr;
  const auto found = cm().ports.find({from.peer_host->machine, from.ps, port_of(address.dst_addr)});
  CmId* listener = found != cm().ports.end() ? found->second : nullptr;
  if (listener == nullptr || !hears(*listener, from, offer)) {
    reject_arrives(offer.serial, no_listener, {});
    return;
  }
  CmId& id = add_id(listener->channel, listener->context, listener->ps, *from.peer_host);
  id.state = State::requested;
  id.peer_host = from.host;
  id.peer = offer;
  id.route.addr.src_storage = address.dst_storage;
  id.route.addr.dst_storage = address.src_storage;
  id.route.addr.addr.ibaddr = {address.addr.ibaddr.dgid, address.addr.ibaddr.sgid,
                               address.addr.ibaddr.pkey};
  // From another subnet, the kernel knows only the router that the request came through.
  const uint16_t hop = next_hop(*from.host, *id.host);
  id.path.dlid = htons(hop == lid_of(*id.host) ? lid_of(*from.host) : hop);
  if (from.ps == RDMA_PS_UDP) {
    id.route.addr.src_storage = listener->route.addr.src_storage;
    id.route.addr.dst_storage = {};
  }
  CmEvent& event = queue_event(id, RDMA_CM_EVENT_CONNECT_REQUEST);
  event.listen_id = listener;
  attach(event, offer);
  id.param = event.param.conn;
}

void reply_arrives(uint64_t serial, const Offer& offer) {
  CmId* id = find_id(serial);
  if (id == nullptr || id->state != State::connecting) {
    if (is_iwarp()) disconnect_arrives(offer.serial);
    reject_arrives(offer.serial, stale_connection, {});
    return;
  }
  id->peer = offer;
  id->state = is_iwarp() ? State::connected : State::replied;
  attach(queue_event(*id, is_iwarp() ? RDMA_CM_EVENT_ESTABLISHED : RDMA_CM_EVENT_CONNECT_RESPONSE),
         offer);
  if (is_iwarp()) connect_iwarp_qp(*id);
}

}  // namespace

Cm& cm() {
  static auto* const instance = new Cm;
  return *instance;
}

uint16_t port_of(const sockaddr& address) {
  if (address.sa_family != AF_IB) return reinterpret_cast<const sockaddr_in&>(address).sin_port;
  return htons(
      static_cast<uint16_t>(be64toh(reinterpret_cast<const sockaddr_ib&>(address).sib_sid)));
}

CmId& add_id(rdma_event_channel* channel, void* context, rdma_port_space space, Host& host) {
  const uint64_t serial = cm().next_serial++;
  CmId& id = *(cm().ids[serial] = std::make_unique<CmId>());
  id.serial = serial;
  id.channel = channel;
  id.context = context;
  id.ps = space;
  id.qp_type = space == RDMA_PS_UDP ? IBV_QPT_UD : IBV_QPT_RC;
  id.host = &host;
  id.ack_timeout = 14;
  ++host.usage.cm_ids;
  return id;
}

// Tells the peer, and drops the id's unread events along with the requests that they announce.
void remove_id(CmId& id) {
  if (id.state == State::connected) send_disconnect(id);
  if (id.state >= State::connecting && id.state <= State::replied) send_reject(id, nullptr, 0);
  if (id.owns_port) cm().ports.erase({id.host->machine, id.ps, port_of(id.route.addr.src_addr)});

  auto& channel = *static_cast<CmChannel*>(id.channel);
  const bool was_readable = !channel.events.empty();
  std::vector<CmId*> orphans;
  channel.events.remove_if([&](const auto& event) {
    if (event->listen_id == &id) orphans.push_back(static_cast<CmId*>(event->id));
    return event->id == &id || event->listen_id == &id;
  });
  eventfd_t ignored = 0;
  if (was_readable && channel.events.empty()) eventfd_read(channel.fd, &ignored);
  --id.host->usage.cm_ids;
  cm().ids.erase(id.serial);
  for (CmId* orphan : orphans) remove_id(*orphan);
}

CmEvent& queue_event(CmId& id, rdma_cm_event_type type, int status) {
  auto& channel = *static_cast<CmChannel*>(id.channel);
  if (channel.events.empty()) eventfd_write(channel.fd, 1);
  CmEvent& event = *channel.events.emplace_back(std::make_unique<CmEvent>());
  event.id = &id;
  event.event = type;
  event.status = status;
  return event;
}

std::unique_ptr<CmEvent> take_event(CmChannel& channel) {
  if (channel.events.empty()) return nullptr;
  auto event = std::move(channel.events.front());
  channel.events.pop_front();
  eventfd_t ignored = 0;
  if (channel.events.empty()) eventfd_read(channel.fd, &ignored);
  return event;
}

void send_request(CmId& id, const rdma_conn_param& param) {
  id.state = State::connecting;
  id.param = param;
  ++network().totals.connection_requests;
  const size_t size = request_data_size + (uses_gids(id) ? ip_header_size : 0);
  if (id.peer_host == nullptr) {
    after(resends * resend_interval, [serial = id.serial] { time_out(serial); });
    return;
  }
  send(id, [from = id, offer = make_offer(id, param.private_data, param.private_data_len, size)] {
    request_arrives(from, offer);
  });
}

void send_reply(CmId& id, const rdma_conn_param& param) {
  id.state = is_iwarp() ? State::connected : State::accepted;
  id.param = param;
  if (is_iwarp()) {
    queue_event(id, RDMA_CM_EVENT_ESTABLISHED);
    iwarp_qp(id)->awaits_first_message = true;
    connect_iwarp_qp(id);
  }
  send(id, [to = id.peer.serial,
            offer = make_offer(id, param.private_data, param.private_data_len, reply_data_size)] {
    reply_arrives(to, offer);
  });
}

void send_ready(CmId& id) {
  id.state = State::connected;
  send(id, [to = id.peer.serial] {
    CmId* peer = find_id(to);
    if (peer == nullptr || peer->state != State::accepted) return;
    peer->state = State::connected;
    queue_event(*peer, RDMA_CM_EVENT_ESTABLISHED);
  });
}

void send_reject(CmId& id, const void* data, size_t length) {
  id.state = State::closed;
  if (id.peer_host == nullptr) return;
  send(id, [to = id.peer.serial, offer = make_offer(id, data, length, reject_data_size)] {
    uint64_t target = to;
    // An end that has had no reply does not know the id that its request made.
    for (auto each = cm().ids.begin(); target == 0 && each != cm().ids.end(); ++each) {
      if (each->second->peer.serial == offer.serial) target = each->first;
    }
    reject_arrives(target, consumer_reject, offer);
  });
}

void send_disconnect(CmId& id) {
  id.state = State::disconnecting;
  if (is_iwarp()) close_iwarp_end(id);
  send(id, [from = id.serial, to = id.peer.serial] {
    disconnect_arrives(to);
    disconnect_arrives(from);
  });
}

void break_iwarp_connection(Qp& qp) {
  CmId* id = find_id(std::exchange(qp.iwarp_cm_id, 0));
  if (id != nullptr && id->state == State::connected) send_disconnect(*id);
}

}  // namespace sim
