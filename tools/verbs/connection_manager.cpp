#include "tools/verbs/connection_manager.h"

#include <ifaddrs.h>
#include <poll.h>

#include <chrono>
#include <cstring>

namespace verbshim::tools {
namespace {

Owned<ibv_qp> attach_qp(rdma_cm_id* id, const Workbench& bench, ibv_srq* srq) {
  ibv_qp_init_attr_ex attributes = bench.describe_qp(IBV_QPT_RC, srq);
  must(rdma_create_qp_ex(id, &attributes), "rdma_create_qp");
  return {id->qp, [id](ibv_qp*) { rdma_destroy_qp(id); }};
}

Owned<rdma_event_channel> make_cm_channel() {
  return own(rdma_create_event_channel(), rdma_destroy_event_channel, "rdma_create_event_channel");
}

Owned<rdma_cm_id> make_cm_id(rdma_event_channel* channel) {
  rdma_cm_id* id = nullptr;
  must(rdma_create_id(channel, &id, nullptr, RDMA_PS_TCP), "rdma_create_id");
  return {id, rdma_destroy_id};
}

sockaddr* as_sockaddr(sockaddr_storage& address) { return reinterpret_cast<sockaddr*>(&address); }

sockaddr_storage with_port(sockaddr_storage address, uint16_t port) {
  static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
  const uint16_t in_network_order = htobe16(port);
  memcpy(reinterpret_cast<char*>(&address) + offsetof(sockaddr_in, sin_port), &in_network_order,
         sizeof in_network_order);
  return address;
}

// On RoCE it is the route's GID. On iWARP it is the interface's first address, IPv4 if it has one.
sockaddr_storage find_socket_address(rdma_event_channel* channel, const std::string& device,
                                     const Route& route) {
  ifaddrs* first = nullptr;
  must(getifaddrs(&first), "getifaddrs");
  const Owned<ifaddrs> interfaces(first, freeifaddrs);
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* interface = first; interface != nullptr; interface = interface->ifa_next) {
      sockaddr* address = interface->ifa_addr;
      if (address == nullptr || address->sa_family != family) continue;
      if (route.kind != "iWARP" && Address::of(*address) != route.source) continue;
      const Owned<rdma_cm_id> id = make_cm_id(channel);
      if (rdma_bind_addr(id.get(), address) == 0 && id->verbs != nullptr &&
          device == ibv_get_device_name(id->verbs->device)) {
        sockaddr_storage found{};
        memcpy(&found, address, family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
        return found;
      }
    }
  }
  throw std::runtime_error("the device's network interface has no IP address");
}

}  // namespace

Address cm_address(const std::string& device, const Route& route) {
  if (route.kind == "InfiniBand") return route.source;
  sockaddr_storage found = find_socket_address(make_cm_channel().get(), device, route);
  return Address::of(*as_sockaddr(found));
}

ConnectionManager::ConnectionManager(TestBed& bed, const Route& route)
    : bed_(bed),
      channel_(make_cm_channel()),
      source_(find_socket_address(channel_.get(), bed.choice.device, route)) {
  listen();
}

void ConnectionManager::listen() {
  for (uint32_t port = bed_.cm_ports.first; port <= bed_.cm_ports.last; ++port) {
    sockaddr_storage address = with_port(source_, port);
    listener_ = make_cm_id(channel_.get());
    if (rdma_bind_addr(listener_.get(), as_sockaddr(address)) == 0 &&
        rdma_listen(listener_.get(), 4) == 0) {
      return;
    }
  }
  fail("rdma_listen", errno);
}

Owned<ibv_context> ConnectionManager::context() const {
  return {listener_->verbs, [](ibv_context*) {}};
}

sockaddr_storage ConnectionManager::other_listener() {
  const uint32_t port = bed_.exchange(be16toh(rdma_get_src_port(listener_.get())));
  // A copy keeps the family and, for a link-local address, the interface.
  sockaddr_storage address = with_port(source_, port);
  if (!bed_.other_port) return address;
  const in6_addr& other = bed_.other_port->address.bytes;
  if (address.ss_family == AF_INET) {
    memcpy(&reinterpret_cast<sockaddr_in&>(address).sin_addr, &other.s6_addr32[3], sizeof(in_addr));
  } else {
    reinterpret_cast<sockaddr_in6&>(address).sin6_addr = other;
  }
  return address;
}

Link ConnectionManager::connect(const Workbench& bench, ibv_srq* srq) {
  constexpr int kResolveMs = 5000;
  sockaddr_storage target = other_listener();
  rdma_cm_id* client = ends_.emplace_back(make_cm_id(channel_.get())).get();
  must(rdma_resolve_addr(client, as_sockaddr(source_), as_sockaddr(target), kResolveMs),
       "rdma_resolve_addr");
  await(RDMA_CM_EVENT_ADDR_RESOLVED);
  must(rdma_resolve_route(client, kResolveMs), "rdma_resolve_route");
  await(RDMA_CM_EVENT_ROUTE_RESOLVED);
  Link link;
  link.sender = attach_qp(client, bench, nullptr);
  rdma_conn_param parameters{};
  parameters.retry_count = parameters.rnr_retry_count = 7;
  must(rdma_connect(client, &parameters), "rdma_connect");
  rdma_cm_id* server = await(RDMA_CM_EVENT_CONNECT_REQUEST);
  link.receiver = attach_qp(server, bench, srq);
  must(rdma_accept(server, &parameters), "rdma_accept");
  await(RDMA_CM_EVENT_ESTABLISHED);
  await(RDMA_CM_EVENT_ESTABLISHED);
  return link;
}

ConnectionManager::Event ConnectionManager::next_event() {
  constexpr std::chrono::seconds kTimeout{10};
  const auto deadline = std::chrono::steady_clock::now() + kTimeout;
  for (pollfd channel{channel_->fd, POLLIN, 0}; poll(&channel, 1, 100) <= 0;) {
    bed_.check_other_end();
    if (std::chrono::steady_clock::now() > deadline) {
      throw NoAnswer("the RDMA CM made no connection in " + std::to_string(kTimeout.count()) +
                     " s");
    }
  }
  rdma_cm_event* event = nullptr;
  must(rdma_get_cm_event(channel_.get(), &event), "rdma_get_cm_event");
  const Owned<rdma_cm_event> acknowledged(event, rdma_ack_cm_event);
  const std::string fault = std::string("connecting gave ") + rdma_event_str(event->event) +
                            ", status " + std::to_string(event->status);
  switch (event->event) {
    case RDMA_CM_EVENT_CONNECT_REQUEST:
      ends_.emplace_back(event->id, rdma_destroy_id);
      [[fallthrough]];
    case RDMA_CM_EVENT_ADDR_RESOLVED:
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
    case RDMA_CM_EVENT_ESTABLISHED:
      return {event->event, event->id};
    case RDMA_CM_EVENT_ADDR_ERROR:
    case RDMA_CM_EVENT_ROUTE_ERROR:
      fail(fault, EHOSTUNREACH);
    case RDMA_CM_EVENT_UNREACHABLE:
    case RDMA_CM_EVENT_CONNECT_ERROR:
    case RDMA_CM_EVENT_REJECTED:
      throw NoAnswer(fault);
    default:
      throw std::runtime_error(fault);
  }
}

rdma_cm_id* ConnectionManager::await(rdma_cm_event_type type) {
  constexpr size_t kMaxEarlyEvents = 8;
  while (early_events_.size() < kMaxEarlyEvents) {
    const auto found = std::ranges::find(early_events_, type, &Event::type);
    if (found != early_events_.end()) {
      rdma_cm_id* id = found->id;
      early_events_.erase(found);
      return id;
    }
    early_events_.push_back(next_event());
  }
  throw std::runtime_error("others connect to the test's RDMA CM port");
}

}  // namespace verbshim::tools
