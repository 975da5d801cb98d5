#pragma once

#include <netinet/in.h>

#include <string>

#include "common/options.h"
#include "emul/device/device.h"

namespace verbshim {

// An IP address or an InfiniBand GID. IPv4 is held in its mapped form, as in a RoCE v2 GID.
struct Ip {
  std::array<uint8_t, 16> bytes{};

  static Ip of(const ibv_gid& gid);
  static Ip of(const sockaddr& address);
  bool operator==(const Ip&) const = default;

  [[nodiscard]] bool is_v4() const;
  [[nodiscard]] bool is_link_local() const;
  [[nodiscard]] bool is_multicast() const;
  // Whether another host could have it: it is no group, no wildcard and no loopback address.
  [[nodiscard]] bool is_unicast() const;
  [[nodiscard]] bool within(const Subnet& subnet) const;
  [[nodiscard]] sockaddr_storage socket_address(uint16_t port, uint32_t interface) const;
  [[nodiscard]] std::string text() const;
};

// Whether pool_allow admits the address.
bool is_allowed(const Options& options, const Ip& address);

// The two ends of a way to a peer. What lies between is for each end's kernel to find.
struct Route {
  Ip local;
  Ip remote;
  uint32_t interface = 0;  // The scope of link-local addresses.
  bool is_infiniband = false;
  uint16_t pkey = 0;  // On InfiniBand, in network order.

  [[nodiscard]] bool has_ends_of(const Route& other) const {
    return local == other.local && remote == other.remote;
  }
};

// A route, and the local device that it starts from.
struct RailPath {
  uint8_t rail = 0;  // Zero is the program's own device, and the standbys follow.
  Route route;

  bool operator==(const RailPath& other) const {
    return rail == other.rail && route.has_ends_of(other.route);
  }
};

// Where an address handle or a connected queue pair leads.
struct Path {
  ibv_ah_attr attr{};
  Route route;                    // With a refusal only its remote end is set.
  const char* refusal = nullptr;  // Why no connection can be made this way, if so.
  bool lacks_gid = false;         // The route's remote end only stands for a LID, so far.

  [[nodiscard]] bool leads_like(const Path& other) const {
    if (attr.is_global != 0 || other.attr.is_global != 0) return route.has_ends_of(other.route);
    return route.local == other.route.local && attr.dlid == other.attr.dlid;
  }
};

Path resolve_path(const Device& device, const ibv_ah_attr& attr);
// Connections are shared between queue pairs, so they serve one partition.
inline constexpr const char* kOtherPartition = "only the partition at P_Key index 0 is served";

// Whether every port's link layer is InfiniBand.
bool is_infiniband(const Device& device);
// From the port's GID to itself, in the partition at P_Key index 0.
Route infiniband_loopback_route(const Device& device, uint8_t port, int gid_index = 0);

// From each IPv4 address of the interface behind an iWARP port to itself.
std::vector<Route> iwarp_loopback_routes(const Device& device, uint8_t port);

// From each address of the device that the RDMA CM can use to itself.
std::vector<Route> own_routes(const Device& device);
// Whether the device still answers, and has an active port.
bool is_up(const Device& device);

// The valid entries of every port's GID table.
std::vector<ibv_gid_entry> gid_table(const Device& device);

}  // namespace verbshim
