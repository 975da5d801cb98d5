// The calls of librdmacm that connect RC queue pairs by their numbers. No socket is ever used.

#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <bit>
#include <cstring>
#include <mutex>

#include "tests/sim/cm.h"

namespace sim {
namespace {

using State = CmId::State;

constexpr uint16_t first_ephemeral_port = 32768;
constexpr uint16_t ephemeral_ports = 28000;

int error(int number) {
  errno = number;
  return -1;
}

CmId& id_of(rdma_cm_id* id) { return *static_cast<CmId*>(id); }

// Every address of a host ends in its IPv4 address. A GID lies where an IPv6 address does.
in_addr ipv4_part(const sockaddr* address) {
  if (address->sa_family == AF_INET) return reinterpret_cast<const sockaddr_in*>(address)->sin_addr;
  return {reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr.s6_addr32[3]};
}

void store(sockaddr_storage& to, const sockaddr* address) {
  std::memcpy(&to, address,
              address->sa_family == AF_INET ? sizeof(sockaddr_in)
              : address->sa_family == AF_IB ? sizeof(sockaddr_ib)
                                            : sizeof(sockaddr_in6));
}

const sockaddr_ib& as_ib(const sockaddr* address) {
  return *reinterpret_cast<const sockaddr_ib*>(address);
}

ibv_gid gid_in(const sockaddr* address) { return std::bit_cast<ibv_gid>(as_ib(address).sib_addr); }

bool is_in_space(const sockaddr* address, rdma_port_space space) {
  return be64toh(as_ib(address).sib_sid) >> 16 == space;
}

int gid_index(const sockaddr& address) {
  if (address.sa_family == AF_IB) return 0;
  const auto& ipv6 = reinterpret_cast<const sockaddr_in6&>(address);
  return address.sa_family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&ipv6.sin6_addr) ? 0 : 1;
}

// Like librdmacm, opens the device under a lock of its own, which hooks must therefore not need.
bool attach_device(CmId& id) {
  static std::mutex opening;
  const std::lock_guard guard(opening);
  if (id.host->cm_context == nullptr) id.host->cm_context = ibv_open_device(id.host);
  id.verbs = id.host->cm_context;
  id.port_num = 1;
  return id.verbs != nullptr;
}

// The wildcard address belongs to the host whose device this thread used last.
int bind_id(CmId& id, const sockaddr* address) {
  // The InfiniBand hosts have no IPoIB, and the others no use for AF_IB.
  const int family = address->sa_family;
  if (is_infiniband() ? family != AF_IB : family != AF_INET && family != AF_INET6) {
    return EAFNOSUPPORT;
  }
  if (family == AF_IB && !is_in_space(address, id.ps)) return EPROTONOSUPPORT;
  if (id.state != State::idle) return EINVAL;
  const in_addr ip = ipv4_part(address);
  Host* host = ip.s_addr == INADDR_ANY ? &current_host() : find_host(ip);
  if (host == nullptr || (host->is_removed && ip.s_addr != INADDR_ANY)) return EADDRNOTAVAIL;
  uint16_t port = port_of(*address);
  if (port != 0 && cm().ports.contains({host->machine, id.ps, port})) return EADDRINUSE;
  while (port == 0 || cm().ports.contains({host->machine, id.ps, port})) {
    port = htons(first_ephemeral_port + cm().next_port++ % ephemeral_ports);
  }
  cm().ports[{host->machine, id.ps, port}] = &id;
  store(id.route.addr.src_storage, address);
  if (family == AF_IB) {
    reinterpret_cast<sockaddr_ib&>(id.route.addr.src_storage).sib_sid =
        htobe64(uint64_t{id.ps} << 16 | ntohs(port));
  } else {
    id.route.addr.src_sin.sin_port = port;
  }
  --id.host->usage.cm_ids;
  ++host->usage.cm_ids;
  id.host = host;
  id.owns_port = true;
  id.state = State::bound;
  return 0;
}

void resolve(CmId& id, const sockaddr* destination) {
  rdma_addr& address = id.route.addr;
  // Nobody checks a GID before the route is asked for.
  if (destination->sa_family == AF_IB) {
    store(address.dst_storage, destination);
    address.addr.ibaddr = {gid_of(*id.host, 0), gid_in(destination),
                           as_ib(&address.src_addr).sib_pkey};
    id.state = State::address_known;
    queue_event(id, RDMA_CM_EVENT_ADDR_RESOLVED);
    return;
  }
  id.peer_host = find_host(ipv4_part(destination));
  if (id.peer_host == nullptr) {
    queue_event(id, RDMA_CM_EVENT_ADDR_ERROR, -EHOSTUNREACH);
    return;
  }
  const uint16_t port = address.src_sin.sin_port;
  store(address.dst_storage, destination);
  address.src_storage = address.dst_storage;
  address.src_sin.sin_port = port;
  (destination->sa_family == AF_INET ? address.src_sin.sin_addr.s_addr
                                     : address.src_sin6.sin6_addr.s6_addr32[3]) =
      sim::address(id.host->index).s_addr;
  const int index = gid_index(*destination);
  address.addr.ibaddr = {gid_of(*id.host, index), gid_of(*id.peer_host, index), 0xffff};
  id.state = State::address_known;
  queue_event(id, RDMA_CM_EVENT_ADDR_RESOLVED);
}

void note_route(CmId& id) {
  id.route.path_rec = &id.path;
  id.route.num_paths = 1;
  id.state = State::route_known;
  queue_event(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
}

int set_path(CmId& id, const ibv_path_data& data) {
  if (id.state != State::address_known ||
      data.flags != (IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL) ||
      data.path.pkey != 0xffff) {
    return error(EINVAL);
  }
  ibv_ah_attr way{};
  way.dlid = ntohs(id.path.dlid = data.path.dlid);
  way.is_global = (ntohl(data.path.flowlabel_hoplimit) & 0xff) != 0 ? 1 : 0;
  way.grh.dgid = data.path.dgid;
  id.peer_host = find_host(*id.host, way);
  note_route(id);
  return 0;
}

int check_offer(const CmId& id, State needed, const rdma_conn_param* param, size_t most_data) {
  if (id.state != needed || param == nullptr) return EINVAL;
  if (!is_iwarp()) return param->private_data_len <= most_data ? 0 : EINVAL;
  const auto found = id.host->qps.find(param->qp_num);
  return found != id.host->qps.end() && found->second->attr.qp_state < IBV_QPS_RTS ? 0 : EINVAL;
}

int ready_to_receive(const CmId& id, ibv_qp_attr& attr) {
  attr.ah_attr.is_global = 1;
  attr.ah_attr.port_num = 1;
  if (uses_gids(id)) attr.ah_attr.dlid = ntohs(id.path.dlid);
  attr.ah_attr.grh.dgid = id.route.addr.addr.ibaddr.dgid;
  attr.ah_attr.grh.sgid_index = gid_index(id.route.addr.dst_addr);
  attr.ah_attr.grh.hop_limit = 64;
  attr.path_mtu = IBV_MTU_4096;
  attr.dest_qp_num = id.peer.param.qp_num;
  attr.rq_psn = id.serial;
  attr.max_dest_rd_atomic = id.peer.param.initiator_depth;
  return IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
         IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
}

int ready_to_send(const CmId& id, ibv_qp_attr& attr) {
  attr.sq_psn = id.peer.serial;
  attr.timeout = id.ack_timeout;
  attr.retry_cnt = id.param.retry_count;
  attr.rnr_retry = id.peer.param.rnr_retry_count;
  attr.max_rd_atomic = id.peer.param.responder_resources;
  return IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
         IBV_QP_MAX_QP_RD_ATOMIC;
}

// A connection request counts against its listener.
CmId& holder(const rdma_cm_event& event) {
  return id_of(event.listen_id != nullptr ? event.listen_id : event.id);
}

}  // namespace

SIM_EXPORT rdma_event_channel* rdma_create_event_channel() {
  const Lock lock;
  if (fails("rdma_create_event_channel")) return nullptr;
  auto channel = std::make_unique<CmChannel>();
  channel->fd = eventfd(0, EFD_CLOEXEC);
  return channel->fd >= 0 ? channel.release() : nullptr;
}

SIM_EXPORT void rdma_destroy_event_channel(rdma_event_channel* channel) {
  const Lock lock;
  for (const auto& [serial, id] : cm().ids) {
    if (id->channel == channel) die("an event channel was destroyed before its ids");
  }
  close(channel->fd);
  delete static_cast<CmChannel*>(channel);
}

SIM_EXPORT int rdma_create_id(rdma_event_channel* channel, rdma_cm_id** id, void* context,
                              rdma_port_space ps) {
  const Lock lock;
  if (fails("rdma_create_id")) return -1;
  if (channel == nullptr || ps == RDMA_PS_IPOIB) return error(EOPNOTSUPP);
  *id = &add_id(channel, context, ps, current_host());
  return 0;
}

SIM_EXPORT int rdma_destroy_id(rdma_cm_id* id) {
  for (;; usleep(100)) {
    const Lock lock;
    if (id_of(id).events_held != 0) continue;
    remove_id(id_of(id));
    return 0;
  }
}

SIM_EXPORT int rdma_set_option(rdma_cm_id* id, int level, int optname, void* optval,
                               size_t optlen) {
  const Lock lock;
  if (fails("rdma_set_option")) return -1;
  if (level == RDMA_OPTION_IB && optname == RDMA_OPTION_IB_PATH) {
    return optlen == sizeof(ibv_path_data)
               ? set_path(id_of(id), *static_cast<ibv_path_data*>(optval))
               : error(EINVAL);
  }
  if (level != RDMA_OPTION_ID) return error(ENOSYS);
  const bool one_byte = optname == RDMA_OPTION_ID_TOS || optname == RDMA_OPTION_ID_ACK_TIMEOUT;
  if (optlen != (one_byte ? 1 : sizeof(int))) return error(EINVAL);
  if (optname == RDMA_OPTION_ID_AFONLY) id_of(id).only_its_family = *static_cast<int*>(optval) != 0;
  if (optname == RDMA_OPTION_ID_ACK_TIMEOUT) id_of(id).ack_timeout = *static_cast<uint8_t*>(optval);
  return 0;
}

SIM_EXPORT int rdma_bind_addr(rdma_cm_id* id, sockaddr* addr) {
  {
    const Lock lock;
    if (fails("rdma_bind_addr")) return -1;
    if (const int number = bind_id(id_of(id), addr)) return error(number);
  }
  return ipv4_part(addr).s_addr == INADDR_ANY || attach_device(id_of(id)) ? 0 : -1;
}

SIM_EXPORT int rdma_listen(rdma_cm_id* id, int /*backlog*/) {
  const Lock lock;
  if (fails("rdma_listen")) return -1;
  if (id_of(id).state != State::bound) return error(EINVAL);
  id_of(id).state = State::listening;
  return 0;
}

SIM_EXPORT int rdma_resolve_addr(rdma_cm_id* id, sockaddr* src_addr, sockaddr* dst_addr,
                                 int /*timeout_ms*/) {
  const Lock lock;
  if (fails("rdma_resolve_addr")) return -1;
  if (id_of(id).state != State::bound) {
    sockaddr_storage any{};
    any.ss_family = dst_addr->sa_family;
    const sockaddr* source = src_addr != nullptr ? src_addr : reinterpret_cast<sockaddr*>(&any);
    if (const int number = bind_id(id_of(id), source)) return error(number);
  }
  if (id->route.addr.src_addr.sa_family != dst_addr->sa_family) return error(EINVAL);
  resolve(id_of(id), dst_addr);
  return 0;
}

SIM_EXPORT int rdma_resolve_route(rdma_cm_id* id, int /*timeout_ms*/) {
  const Lock lock;
  if (fails("rdma_resolve_route")) return -1;
  if (id_of(id).state != State::address_known) return error(EINVAL);
  CmId& self = id_of(id);
  if (uses_gids(self)) {
    self.peer_host = find_host(self.route.addr.addr.ibaddr.dgid);
    if (self.peer_host == nullptr) {
      queue_event(self, RDMA_CM_EVENT_ROUTE_ERROR, -EINVAL);
      return 0;
    }
    self.path.dlid = htons(next_hop(*self.host, *self.peer_host));
  }
  note_route(self);
  return 0;
}

SIM_EXPORT int rdma_connect(rdma_cm_id* id, rdma_conn_param* conn_param) {
  for (bool counted = false;; usleep(100)) {
    const Lock lock;
    const Host* peer = find_host(ipv4_part(rdma_get_peer_addr(id)));
    if (peer == nullptr || !peer->holds_connects) break;
    if (!std::exchange(counted, true)) ++network().totals.held_connects;
  }
  const Lock lock;
  if (fails("rdma_connect")) return -1;
  const size_t room = request_data_size + (uses_gids(id_of(id)) ? ip_header_size : 0);
  if (const int number = check_offer(id_of(id), State::route_known, conn_param, room)) {
    return error(number);
  }
  send_request(id_of(id), *conn_param);
  return 0;
}

SIM_EXPORT int rdma_accept(rdma_cm_id* id, rdma_conn_param* conn_param) {
  const Lock lock;
  if (fails("rdma_accept")) return -1;
  if (const int number = check_offer(id_of(id), State::requested, conn_param, reply_data_size)) {
    return error(number);
  }
  send_reply(id_of(id), *conn_param);
  return 0;
}

SIM_EXPORT int rdma_reject(rdma_cm_id* id, const void* private_data, uint8_t private_data_len) {
  const Lock lock;
  if (fails("rdma_reject")) return -1;
  const State state = id_of(id).state;
  if ((state != State::requested && state != State::replied) ||
      private_data_len > reject_data_size) {
    return error(EINVAL);
  }
  send_reject(id_of(id), private_data, private_data_len);
  return 0;
}

SIM_EXPORT int rdma_init_qp_attr(rdma_cm_id* id, ibv_qp_attr* qp_attr, int* qp_attr_mask) {
  const Lock lock;
  if (fails("rdma_init_qp_attr")) return -1;
  const CmId& self = id_of(id);
  const ibv_qp_state state = qp_attr->qp_state;
  const bool needs_peer = state != IBV_QPS_INIT && !is_iwarp();
  if (self.state < State::address_known || self.state == State::closed ||
      (needs_peer && self.peer.serial == 0)) {
    return error(EINVAL);
  }
  *qp_attr = {};
  qp_attr->qp_state = state;
  qp_attr->port_num = 1;
  qp_attr->qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
  if (is_iwarp()) {
    qp_attr->qp_access_flags |= IBV_ACCESS_REMOTE_READ;
    *qp_attr_mask = state == IBV_QPS_RTS ? 0 : IBV_QP_STATE | IBV_QP_ACCESS_FLAGS;
  } else if (state == IBV_QPS_INIT) {
    if (self.peer.param.initiator_depth != 0) {
      qp_attr->qp_access_flags |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    }
    *qp_attr_mask = IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
  } else {
    *qp_attr_mask = (state == IBV_QPS_RTR ? ready_to_receive : ready_to_send)(self, *qp_attr);
  }
  return 0;
}

SIM_EXPORT int rdma_establish(rdma_cm_id* id) {
  const Lock lock;
  if (fails("rdma_establish")) return -1;
  if (id_of(id).state != State::replied) return error(EINVAL);
  send_ready(id_of(id));
  return 0;
}

SIM_EXPORT int rdma_disconnect(rdma_cm_id* id) {
  const Lock lock;
  if (id_of(id).state < State::connected) return error(EINVAL);
  if (id_of(id).state == State::connected) send_disconnect(id_of(id));
  return 0;
}

SIM_EXPORT int rdma_get_cm_event(rdma_event_channel* channel, rdma_cm_event** event) {
  std::unique_ptr<CmEvent> next;
  while (!next) {
    {
      const Lock lock;
      next = take_event(*static_cast<CmChannel*>(channel));
      if (next) ++holder(*next).events_held;
    }
    if (next) break;
    if ((fcntl(channel->fd, F_GETFL) & O_NONBLOCK) != 0) return error(EAGAIN);
    pollfd readable{channel->fd, POLLIN, 0};
    if (poll(&readable, 1, -1) < 0) return -1;
  }
  const bool is_request = next->event == RDMA_CM_EVENT_CONNECT_REQUEST;
  if ((is_request || next->event == RDMA_CM_EVENT_ADDR_RESOLVED) &&
      !attach_device(id_of(next->id))) {
    if (is_request) {
      rdma_destroy_id(next->id);
      rdma_ack_cm_event(next.release());
      return rdma_get_cm_event(channel, event);
    }
    next->event = RDMA_CM_EVENT_ADDR_ERROR;
    next->status = -ENODEV;
  }
  *event = next.release();
  return 0;
}

SIM_EXPORT int rdma_ack_cm_event(rdma_cm_event* event) {
  const Lock lock;
  --holder(*event).events_held;
  delete static_cast<CmEvent*>(event);
  return 0;
}

SIM_EXPORT __be16 rdma_get_src_port(rdma_cm_id* id) { return port_of(id->route.addr.src_addr); }

}  // namespace sim
