// The kernel's connection manager, under the real librdmacm. It knows IPv4, and reliable
// connections.
#include <rdma/rdma_user_cm.h>
#include <sys/eventfd.h>

#include <deque>

#include "tests/models/file.h"
#include "tests/models/transport.h"

namespace model {
namespace {

// librdmacm's header, which names these, cannot be included beside the kernel's.
enum Event : uint32_t {
  kAddressResolved = 0,
  kAddressError = 1,
  kRouteResolved = 2,
  kConnectRequest = 4,
  kConnectResponse = 5,
  kRejected = 8,
  kEstablished = 9,
  kDisconnected = 10,
};

// InfiniBand's reasons for a reject, and the room that each of its messages has for private data.
constexpr int kNoListener = 8;
constexpr int kRejectedByPeer = 28;
constexpr uint8_t kRequestBytes = 56;
constexpr uint8_t kRejectBytes = 148;
constexpr uint8_t kReplyBytes = 196;
constexpr uint8_t kDefaultAckTimeout = 18;

class EventChannel;

struct CmId {
  uint32_t handle = 0;
  uint64_t user_id = 0;
  uint16_t port_space = 0;
  EventChannel* channel = nullptr;
  Host* host = nullptr;  // Null until it is bound to more than the wildcard.
  sockaddr_in local{};
  sockaddr_in remote{};
  bool listens = false;
  bool has_route = false;
  bool is_passive = false;
  bool is_connected = false;
  CmId* peer = nullptr;
  rdma_ucm_conn_param own{};
  rdma_ucm_conn_param peers{};
  uint32_t events_read = 0;
};

// The fabric's lock guards it.
std::map<uint32_t, CmId>& cm_ids() {
  static auto& all = *new std::map<uint32_t, CmId>;
  return all;
}

CmId& make_id(EventChannel* channel, uint16_t port_space) {
  static uint32_t next_handle = 0;
  CmId& id = cm_ids()[next_handle];
  id.handle = next_handle++;
  id.channel = channel;
  id.port_space = port_space;
  return id;
}

class EventChannel final : public File {
 public:
  explicit EventChannel(int fd) : fd_(fd) {}
  ~EventChannel() override;

  int write(std::span<const uint8_t> command) override;
  // `owner` is the listener for a request, and otherwise `id`.
  void add(CmId& owner, const CmId& id, Event type, int status, const rdma_ucm_conn_param& param);
  // Drops the events of `id`, and returns the requests that a listener had not read.
  std::vector<uint32_t> forget(const CmId& id);

 private:
  struct Queued {
    CmId* owner;
    rdma_ucm_event_resp event;
  };

  int next_event(const DriverData& data);
  void update_readiness(bool was_empty) const;

  int fd_;
  std::deque<Queued> events_;
};

void tell(CmId& id, Event type, int status = 0, const rdma_ucm_conn_param& param = {}) {
  id.channel->add(id, id, type, status, param);
}

// The receiver's view of what a peer sent. InfiniBand pads private data to its full room.
rdma_ucm_conn_param as_received(rdma_ucm_conn_param param, uint8_t room) {
  std::swap(param.initiator_depth, param.responder_resources);
  std::fill(param.private_data + param.private_data_len, std::end(param.private_data), 0);
  if (!profile().is_iwarp) param.private_data_len = room;
  return param;
}

Qp* qp_of(const CmId& id) { return id.host != nullptr ? id.host->find_qp(id.own.qp_num) : nullptr; }

void disconnect(CmId& id) {
  if (!id.is_connected) return;
  const std::array ends{&id, id.peer};
  for (CmId* end : ends) {
    end->is_connected = false;
    end->peer = nullptr;
    tell(*end, kDisconnected);
  }
  // Closing an iWARP connection fails both queue pairs.
  for (const CmId* end : ends) {
    Qp* qp = profile().is_iwarp ? qp_of(*end) : nullptr;
    if (qp == nullptr) continue;
    qp->on_failure = nullptr;
    fail(*qp);
  }
}

void reject(CmId& id, const rdma_ucm_conn_param& param) {
  if (id.peer == nullptr) return;
  CmId& peer = *std::exchange(id.peer, nullptr);
  peer.peer = nullptr;
  tell(peer, kRejected, profile().is_iwarp ? -ECONNREFUSED : kRejectedByPeer,
       as_received(param, kRejectBytes));
}

uint32_t destroy(CmId& id) {
  disconnect(id);
  reject(id, {});
  for (const uint32_t request : id.channel->forget(id)) destroy(cm_ids().at(request));
  const uint32_t events_read = id.events_read;
  cm_ids().erase(id.handle);
  return events_read;
}

bool holds(const CmId& id, uint16_t port_space, const sockaddr_in& address) {
  const bool overlaps = id.local.sin_addr.s_addr == address.sin_addr.s_addr ||
                        id.local.sin_addr.s_addr == INADDR_ANY ||
                        address.sin_addr.s_addr == INADDR_ANY;
  return !id.is_passive && id.port_space == port_space && id.local.sin_port == address.sin_port &&
         overlaps;
}

int bind(CmId& id, sockaddr_in address) {
  if (address.sin_family != AF_INET) return EAFNOSUPPORT;
  Host* host = find_host(address.sin_addr);
  if (host == nullptr && address.sin_addr.s_addr != INADDR_ANY) return EADDRNOTAVAIL;
  const auto is_taken = [&] {
    return std::ranges::any_of(
        cm_ids(), [&](const auto& other) { return holds(other.second, id.port_space, address); });
  };
  if (address.sin_port == 0) {
    static uint16_t last_port = 0;
    do {
      address.sin_port = htons(32768 + ++last_port % 28000);
    } while (is_taken());
  }
  if (is_taken()) return EADDRINUSE;
  id.host = host;
  id.local = address;
  return 0;
}

sockaddr_in ipv4_in(const sockaddr_in6& address) {
  return load<sockaddr_in>(reinterpret_cast<uintptr_t>(&address));
}

int resolve_address(CmId& id, const rdma_ucm_resolve_ip& request) {
  id.remote = ipv4_in(request.dst_addr);
  if (id.remote.sin_family != AF_INET) return EAFNOSUPPORT;
  const bool is_reachable = find_host(id.remote.sin_addr) != nullptr;
  sockaddr_in source = ipv4_in(request.src_addr);
  if (source.sin_family == 0)
    source = {AF_INET, 0, is_reachable ? id.remote.sin_addr : in_addr{}, {}};
  if (id.local.sin_port == 0) {
    if (const int error = bind(id, source)) return error;
  }
  tell(id, is_reachable ? kAddressResolved : kAddressError, is_reachable ? 0 : -EHOSTUNREACH);
  return 0;
}

int connect(CmId& id, const rdma_ucm_conn_param& param) {
  if (!id.has_route || (!profile().is_iwarp && param.private_data_len > kRequestBytes))
    return EINVAL;
  id.own = param;
  const auto listener = std::ranges::find_if(cm_ids(), [&](const auto& other) {
    return other.second.listens && holds(other.second, id.port_space, id.remote);
  });
  if (listener == cm_ids().end()) {
    tell(id, kRejected, profile().is_iwarp ? -ECONNREFUSED : kNoListener);
    return 0;
  }
  CmId& request = make_id(listener->second.channel, id.port_space);
  request.host = find_host(id.remote.sin_addr);
  request.local = id.remote;
  request.remote = id.local;
  request.has_route = request.is_passive = true;
  request.peers = param;
  request.peer = &id;
  id.peer = &request;
  request.channel->add(listener->second, request, kConnectRequest, 0,
                       as_received(param, kRequestBytes));
  return 0;
}

int establish_iwarp(CmId& passive) {
  CmId& active = *passive.peer;
  for (const CmId* end : {&passive, &active}) {
    if (qp_of(*end) == nullptr || qp_of(*end)->state >= IBV_QPS_RTS) return EINVAL;
  }
  for (CmId* end : {&passive, &active}) {
    Qp& qp = *qp_of(*end);
    qp.state = qp.attr.qp_state = IBV_QPS_RTS;
    qp.peer_host = end->peer->host;
    qp.attr.dest_qp_num = end->peer->own.qp_num;
    qp.on_failure = [end] { disconnect(*end); };
    end->is_connected = true;
  }
  tell(passive, kEstablished);
  tell(active, kEstablished, 0, as_received(passive.own, kReplyBytes));
  for (const CmId* end : {&passive, &active}) run(*qp_of(*end));
  return 0;
}

// With no parameters, this is the active side's last step.
int accept(CmId& id, const rdma_ucm_accept& request) {
  if (id.peer == nullptr || id.is_connected) return EINVAL;
  if (request.conn_param.valid == 0) {
    id.is_connected = id.peer->is_connected = true;
    tell(*id.peer, kEstablished);
    return 0;
  }
  id.user_id = request.uid;
  id.peer->peers = id.own = request.conn_param;
  if (profile().is_iwarp) return establish_iwarp(id);
  tell(*id.peer, kConnectResponse, 0, as_received(id.own, kReplyBytes));
  return 0;
}

ibv_gid gid_at(const sockaddr_in& address) {
  const Host* host = find_host(address.sin_addr);
  return host != nullptr ? host->gid() : ibv_gid{};
}

// One end's rnr_retry_count becomes the other's rnr_retry, and the RNR timer is left at 0.
ib_uverbs_qp_attr attributes_for(const CmId& id, uint32_t state) {
  ib_uverbs_qp_attr attr{};
  attr.qp_state = state;
  attr.port_num = attr.ah_attr.port_num = attr.ah_attr.is_global = attr.ah_attr.grh.sgid_index = 1;
  attr.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
  std::ranges::copy(gid_at(id.remote).raw, attr.ah_attr.grh.dgid);
  attr.path_mtu = IBV_MTU_4096;
  attr.dest_qp_num = id.peers.qp_num;
  attr.max_dest_rd_atomic = id.peers.initiator_depth;
  attr.max_rd_atomic = id.peers.responder_resources;
  attr.timeout = kDefaultAckTimeout;
  attr.retry_cnt = (id.is_passive ? id.peers : id.own).retry_count;
  attr.rnr_retry = id.peers.rnr_retry_count;
  if (profile().is_iwarp) {
    attr.qp_attr_mask =
        state == IBV_QPS_RTS ? IBV_QP_PORT : IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PORT;
  } else if (state == IBV_QPS_INIT) {
    attr.qp_attr_mask = IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
  } else if (state == IBV_QPS_RTR) {
    attr.qp_attr_mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                        IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  } else {
    attr.qp_attr_mask = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                        IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
  }
  return attr;
}

rdma_ucm_query_route_resp route_of(const CmId& id) {
  rdma_ucm_query_route_resp route{};
  std::memcpy(&route.src_addr, &id.local, sizeof id.local);
  std::memcpy(&route.dst_addr, &id.remote, sizeof id.remote);
  if (id.host == nullptr) return route;
  route.node_guid = htobe64(id.host->guid());
  route.ibdev_index = id.host->index;
  route.port_num = 1;
  route.num_paths = id.has_route && !profile().is_iwarp ? 1 : 0;
  std::ranges::copy(id.host->gid().raw, route.ib_route[0].sgid);
  std::ranges::copy(gid_at(id.remote).raw, route.ib_route[0].dgid);
  route.ib_route[0].pkey = 0xffff;
  route.ib_route[0].mtu = IBV_MTU_4096;
  return route;
}

// Calls `handle` with the identifier that a command of type Request names.
template <class Request, class Handle>
int with_id(const DriverData& data, Handle handle) {
  const auto request = data.request<Request>();
  const auto found = cm_ids().find(request.id);
  return found != cm_ids().end() ? handle(found->second, request) : ENOENT;
}

// The same for a command whose answer `produce` returns.
template <class Request, class Produce>
int answer_for_id(const DriverData& data, Produce produce) {
  return with_id<Request>(data, [&](CmId& id, const Request& request) {
    data.respond(produce(id, request));
    return 0;
  });
}

int run_command(uint32_t number, const DriverData& data) {
  switch (number) {
    case RDMA_USER_CM_CMD_DESTROY_ID:
      return answer_for_id<rdma_ucm_destroy_id>(data, [](CmId& id, auto&) { return destroy(id); });
    case RDMA_USER_CM_CMD_BIND_IP:
      return with_id<rdma_ucm_bind_ip>(
          data, [](CmId& id, auto& request) { return bind(id, ipv4_in(request.addr)); });
    case RDMA_USER_CM_CMD_RESOLVE_IP:
      return with_id<rdma_ucm_resolve_ip>(data, resolve_address);
    case RDMA_USER_CM_CMD_RESOLVE_ROUTE:
      return with_id<rdma_ucm_resolve_route>(data, [](CmId& id, auto&) {
        id.has_route = true;
        tell(id, kRouteResolved);
        return 0;
      });
    case RDMA_USER_CM_CMD_QUERY_ROUTE:
    case RDMA_USER_CM_CMD_QUERY:  // The plugin reads only the GUID, with which both answers begin.
      return answer_for_id<rdma_ucm_query>(data, [](CmId& id, auto&) { return route_of(id); });
    case RDMA_USER_CM_CMD_LISTEN:
      return with_id<rdma_ucm_listen>(data, [](CmId& id, auto&) {
        id.listens = true;
        return 0;
      });
    case RDMA_USER_CM_CMD_CONNECT:
      return with_id<rdma_ucm_connect>(
          data, [](CmId& id, auto& request) { return connect(id, request.conn_param); });
    case RDMA_USER_CM_CMD_ACCEPT:
      return with_id<rdma_ucm_accept>(data, accept);
    case RDMA_USER_CM_CMD_REJECT:
      return with_id<rdma_ucm_reject>(data, [](CmId& id, auto& request) {
        rdma_ucm_conn_param param{};
        std::ranges::copy(request.private_data, param.private_data);
        param.private_data_len = request.private_data_len;
        reject(id, param);
        return 0;
      });
    case RDMA_USER_CM_CMD_DISCONNECT:
      return with_id<rdma_ucm_disconnect>(data, [](CmId& id, auto&) {
        disconnect(id);
        return 0;
      });
    case RDMA_USER_CM_CMD_INIT_QP_ATTR:
      return answer_for_id<rdma_ucm_init_qp_attr>(
          data, [](CmId& id, auto& request) { return attributes_for(id, request.qp_state); });
    case RDMA_USER_CM_CMD_SET_OPTION:
      return 0;
    default:
      // Without BIND, librdmacm keeps to the commands for IP addresses.
      return ENOSYS;
  }
}

EventChannel::~EventChannel() {
  const auto is_mine = [this](const auto& entry) { return entry.second.channel == this; };
  for (;;) {
    const auto left = std::ranges::find_if(cm_ids(), is_mine);
    if (left == cm_ids().end()) return;
    destroy(left->second);
  }
}

int EventChannel::write(std::span<const uint8_t> command) {
  const auto header = DriverData{command, {}}.request<rdma_ucm_cmd_hdr>();
  DriverData data{command.subspan(sizeof header), {}};
  if (header.cmd == RDMA_USER_CM_CMD_CREATE_ID) {
    const auto request = data.request<rdma_ucm_create_id>();
    CmId& id = make_id(this, request.ps);
    id.user_id = request.uid;
    store(request.response, id.handle);
    return 0;
  }
  // Every other command that has a response begins with its address.
  data.out = {reinterpret_cast<uint8_t*>(data.request<uint64_t>()), header.out};
  return header.cmd == RDMA_USER_CM_CMD_GET_EVENT ? next_event(data)
                                                  : run_command(header.cmd, data);
}

void EventChannel::update_readiness(bool was_empty) const {
  eventfd_t ignored = 0;
  if (was_empty && !events_.empty()) eventfd_write(fd_, 1);
  if (!was_empty && events_.empty()) eventfd_read(fd_, &ignored);
}

void EventChannel::add(CmId& owner, const CmId& id, Event type, int status,
                       const rdma_ucm_conn_param& param) {
  // A request has no owner in the program until it is accepted.
  if (owner.user_id == 0) return;
  const bool was_empty = events_.empty();
  rdma_ucm_event_resp& event = events_.emplace_back(Queued{&owner, {}}).event;
  event.uid = owner.user_id;
  event.id = id.handle;
  event.event = type;
  event.status = status;
  event.param.conn = param;
  update_readiness(was_empty);
}

int EventChannel::next_event(const DriverData& data) {
  if (events_.empty()) return EAGAIN;
  ++events_.front().owner->events_read;
  data.respond(events_.front().event);
  events_.pop_front();
  update_readiness(false);
  return 0;
}

std::vector<uint32_t> EventChannel::forget(const CmId& id) {
  const bool was_empty = events_.empty();
  std::vector<uint32_t> requests;
  std::erase_if(events_, [&](const Queued& queued) {
    if (queued.owner == &id && queued.event.id != id.handle) requests.push_back(queued.event.id);
    return queued.owner == &id || queued.event.id == id.handle;
  });
  update_readiness(was_empty);
  return requests;
}

}  // namespace

std::unique_ptr<File> open_rdma_cm(int fd) { return std::make_unique<EventChannel>(fd); }

}  // namespace model
