#include "emul/device/address.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <infiniband/ib.h>
#include <netlink/route/neighbour.h>
#include <netpacket/packet.h>

#include <cstring>

namespace verbshim {
namespace {

using Mac = std::array<uint8_t, 6>;

constexpr std::array<uint8_t, 12> kMappedPrefix{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};

Ip mapped(const in_addr& address) {
  Ip ip;
  std::ranges::copy(kMappedPrefix, ip.bytes.begin());
  memcpy(&ip.bytes[kMappedPrefix.size()], &address, sizeof(address));
  return ip;
}

// An iWARP GID is the port's MAC address, padded with zeros.
Mac mac_of(const ibv_gid& gid) {
  Mac mac;
  std::copy_n(gid.raw, mac.size(), mac.begin());
  return mac;
}

// The IPv4 addresses of this host's interfaces that have this MAC address.
std::vector<Ip> own_addresses(const Mac& mac) {
  ifaddrs* first = nullptr;
  check(getifaddrs(&first));
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<Ip> found;
  for (const ifaddrs* link = first; link != nullptr; link = link->ifa_next) {
    if (link->ifa_addr == nullptr || link->ifa_addr->sa_family != AF_PACKET) continue;
    const auto& hardware = reinterpret_cast<const sockaddr_ll&>(*link->ifa_addr);
    if (!std::equal(mac.begin(), mac.end(), hardware.sll_addr)) continue;
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr != nullptr && entry->ifa_addr->sa_family == AF_INET &&
          strcmp(entry->ifa_name, link->ifa_name) == 0) {
        found.push_back(Ip::of(*entry->ifa_addr));
      }
    }
  }
  return found;
}

std::optional<Ip> neighbour(const Mac& mac) {
  const std::unique_ptr<nl_sock, void (*)(nl_sock*)> socket(check(nl_socket_alloc()),
                                                            nl_socket_free);
  nl_cache* table = nullptr;
  if (nl_connect(socket.get(), NETLINK_ROUTE) != 0 ||
      rtnl_neigh_alloc_cache(socket.get(), &table) != 0) {
    return std::nullopt;
  }
  const ScopeExit free_table([table] { nl_cache_free(table); });
  for (nl_object* each = nl_cache_get_first(table); each != nullptr;
       each = nl_cache_get_next(each)) {
    auto* entry = reinterpret_cast<rtnl_neigh*>(each);
    const nl_addr* link = rtnl_neigh_get_lladdr(entry);
    if (rtnl_neigh_get_family(entry) == AF_INET && link != nullptr &&
        nl_addr_get_len(link) == mac.size() &&
        memcmp(nl_addr_get_binary_addr(link), mac.data(), mac.size()) == 0) {
      return mapped(*static_cast<in_addr*>(nl_addr_get_binary_addr(rtnl_neigh_get_dst(entry))));
    }
  }
  return std::nullopt;
}

// These three complete a route whose remote end is the GID, or return why they cannot.
const char* resolve_iwarp(const Device& device, const ibv_ah_attr& attr, Route& route) {
  const std::vector<Route> own = iwarp_loopback_routes(device, attr.port_num);
  if (own.empty()) return "the port's interface has no IPv4 address";
  if (!route.remote.is_v4()) {
    const Mac mac = mac_of(attr.grh.dgid);
    const std::vector<Ip> on_this_host = own_addresses(mac);
    const std::optional<Ip> peer = on_this_host.empty() ? neighbour(mac) : on_this_host.front();
    if (!peer) {
      return "the peer's MAC address is not in the IPv4 neighbour table (ping it first, or give "
             "its IPv4-mapped address as the GID)";
    }
    route.remote = *peer;
  }
  route.local = own.front().local;
  return nullptr;
}

const char* resolve_infiniband(const Device& device, const ibv_ah_attr& attr, Route& route) {
  if (route.remote.is_multicast()) return "it is a multicast group";
  if (!is_infiniband(device)) return "the address is InfiniBand's, and not all ports are";
  const Ip remote = route.remote;
  route = infiniband_loopback_route(device, attr.port_num,
                                    attr.is_global != 0 ? attr.grh.sgid_index : 0);
  route.remote = remote;
  return nullptr;
}

const char* resolve_roce(const Device& device, const ibv_ah_attr& attr, Route& route) {
  if (route.remote.is_multicast()) return "it is a multicast group";
  ibv_gid_entry source{};
  if (ibv_query_gid_ex(device.context(), attr.port_num, attr.grh.sgid_index, &source, 0) != 0) {
    return "the source GID index is not in use";
  }
  if (source.gid_type == IBV_GID_TYPE_IB) return resolve_infiniband(device, attr, route);
  if (source.gid_type != IBV_GID_TYPE_ROCE_V2) {
    return "the source GID is RoCE v1; choose a RoCE v2 GID index";
  }
  if (Ip::of(source.gid).is_v4() != route.remote.is_v4())
    return "one GID is IPv4 and the other IPv6";
  route = {Ip::of(source.gid), route.remote, source.ndev_ifindex};
  return nullptr;
}

}  // namespace

Ip Ip::of(const ibv_gid& gid) {
  Ip ip;
  std::ranges::copy(gid.raw, ip.bytes.begin());
  return ip;
}

Ip Ip::of(const sockaddr& address) {
  if (address.sa_family == AF_INET) {
    return mapped(reinterpret_cast<const sockaddr_in&>(address).sin_addr);
  }
  static_assert(offsetof(sockaddr_ib, sib_addr) == offsetof(sockaddr_in6, sin6_addr));
  Ip ip;
  memcpy(ip.bytes.data(), &reinterpret_cast<const sockaddr_in6&>(address).sin6_addr, 16);
  return ip;
}

bool Ip::is_v4() const {
  return std::equal(kMappedPrefix.begin(), kMappedPrefix.end(), bytes.begin());
}

bool Ip::is_link_local() const { return bytes[0] == 0xfe && (bytes[1] & 0xc0) == 0x80; }

bool Ip::is_multicast() const { return is_v4() ? (bytes[12] & 0xf0) == 0xe0 : bytes[0] == 0xff; }

bool Ip::is_unicast() const {
  constexpr uint8_t kLoopbackNetwork = 127;
  if (is_multicast()) return false;
  if (is_v4()) return bytes[12] != 0 && bytes[12] != kLoopbackNetwork;
  return std::any_of(bytes.begin(), bytes.end() - 1, [](uint8_t byte) { return byte != 0; });
}

bool is_allowed(const Options& options, const Ip& address) {
  const auto holds_it = [&](const Subnet& subnet) { return address.within(subnet); };
  return options.pool_allow.empty() || std::ranges::any_of(options.pool_allow, holds_it);
}

bool Ip::within(const Subnet& subnet) const {
  for (unsigned bit = 0; bit < std::min(subnet.bits, 128U); ++bit) {
    if (((bytes[bit / 8] ^ subnet.address[bit / 8]) & (0x80U >> (bit % 8))) != 0) return false;
  }
  return true;
}

sockaddr_storage Ip::socket_address(uint16_t port, uint32_t interface) const {
  sockaddr_storage storage{};
  if (is_v4()) {
    sockaddr_in v4{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {}, .sin_zero = {}};
    memcpy(&v4.sin_addr, &bytes[kMappedPrefix.size()], sizeof(v4.sin_addr));
    memcpy(&storage, &v4, sizeof(v4));
  } else {
    sockaddr_in6 v6{};
    v6.sin6_family = AF_INET6;
    v6.sin6_port = htons(port);
    v6.sin6_scope_id = is_link_local() ? interface : 0;
    memcpy(&v6.sin6_addr, bytes.data(), bytes.size());
    memcpy(&storage, &v6, sizeof(v6));
  }
  return storage;
}

std::string Ip::text() const {
  std::array<char, INET6_ADDRSTRLEN> buffer{};
  inet_ntop(is_v4() ? AF_INET : AF_INET6, &bytes[is_v4() ? kMappedPrefix.size() : 0], buffer.data(),
            buffer.size());
  return buffer.data();
}

std::vector<Route> iwarp_loopback_routes(const Device& device, uint8_t port) {
  ibv_gid gid{};
  check(ibv_query_gid(device.context(), port, 0, &gid));
  if (const Ip own = Ip::of(gid); own.is_v4()) return {{.local = own, .remote = own}};
  std::vector<Route> routes;
  for (const Ip& ip : own_addresses(mac_of(gid))) routes.push_back({.local = ip, .remote = ip});
  return routes;
}

Path resolve_path(const Device& device, const ibv_ah_attr& attr) {
  constexpr uint16_t kFirstMulticastLid = 0xc000;
  Path path{.attr = attr, .route = {}};
  if (attr.is_global != 0) {
    path.route.remote = Ip::of(attr.grh.dgid);
    path.refusal = (device.is_iwarp() ? resolve_iwarp : resolve_roce)(device, attr, path.route);
    return path;
  }
  // This stand-in for an address only has to tell peers apart.
  path.route.remote.bytes[0] = attr.dlid >= kFirstMulticastLid ? 0xff : 0;
  memcpy(&path.route.remote.bytes[2], &attr.dlid, sizeof(attr.dlid));
  path.refusal = resolve_infiniband(device, attr, path.route);
  path.lacks_gid = true;
  return path;
}

bool is_infiniband(const Device& device) {
  if (device.is_iwarp()) return false;
  for (uint8_t port = 1; port != 0 && port <= device.limits().phys_port_cnt; ++port) {
    ibv_port_attr attr{};
    check(ibv_query_port(device.context(), port, &attr));
    if (attr.link_layer == IBV_LINK_LAYER_ETHERNET) return false;
  }
  return true;
}

Route infiniband_loopback_route(const Device& device, uint8_t port, int gid_index) {
  ibv_gid gid{};
  check(ibv_query_gid(device.context(), port, gid_index, &gid));
  Route route{.local = Ip::of(gid), .remote = Ip::of(gid), .is_infiniband = true};
  check(ibv_query_pkey(device.context(), port, 0, &route.pkey));
  return route;
}

std::vector<Route> own_routes(const Device& device) {
  std::vector<Route> routes;
  const bool uses_gids = is_infiniband(device);
  if (!uses_gids && !device.is_iwarp()) {
    for (const ibv_gid_entry& entry : gid_table(device)) {
      if (entry.gid_type == IBV_GID_TYPE_ROCE_V2)
        routes.push_back({Ip::of(entry.gid), Ip::of(entry.gid), entry.ndev_ifindex});
    }
    return routes;
  }
  for (uint8_t port = 1; port != 0 && port <= device.limits().phys_port_cnt; ++port) {
    std::ranges::copy(uses_gids ? std::vector{infiniband_loopback_route(device, port)}
                                : iwarp_loopback_routes(device, port),
                      std::back_inserter(routes));
  }
  return routes;
}

bool is_up(const Device& device) {
  for (uint8_t port = 1; port != 0 && port <= device.limits().phys_port_cnt; ++port) {
    ibv_port_attr attr{};
    if (ibv_query_port(device.context(), port, &attr) == 0 && attr.state == IBV_PORT_ACTIVE)
      return true;
  }
  return false;
}

std::vector<ibv_gid_entry> gid_table(const Device& device) {
  std::vector<ibv_gid_entry> table;
  for (uint8_t port = 1; port != 0 && port <= device.limits().phys_port_cnt; ++port) {
    ibv_port_attr attr{};
    check(ibv_query_port(device.context(), port, &attr));
    table.resize(table.size() + attr.gid_tbl_len);
  }
  const ssize_t count = ibv_query_gid_table(device.context(), table.data(), table.size(), 0);
  if (count < 0) fail(static_cast<int>(-count));
  table.resize(count);
  return table;
}

}  // namespace verbshim
