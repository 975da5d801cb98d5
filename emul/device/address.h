#pragma once

#include <netinet/in.h>

#include <string>

#include "common/options.h"
#include "emul/device/device.h"

namespace verbshim {

// An IP address; IPv4 is held in its mapped form, as in a RoCE v2 GID.
struct Ip {
  std::array<uint8_t, 16> bytes{};

  static Ip of(const ibv_gid& gid);
  static Ip of(const sockaddr& address);
  bool operator==(const Ip&) const = default;

  [[nodiscard]] bool is_v4() const;
  [[nodiscard]] bool is_link_local() const;
  [[nodiscard]] bool is_multicast() const;
  [[nodiscard]] bool within(const Subnet& subnet) const;
  [[nodiscard]] sockaddr_storage socket_address(uint16_t port, uint32_t interface) const;
  [[nodiscard]] std::string text() const;
};

// The two ends of a way to a peer. What lies between is for each end's kernel to find.
struct Route {
  Ip local;
  Ip remote;
  uint32_t interface = 0;  // The scope of link-local addresses.

  [[nodiscard]] bool has_ends_of(const Route& other) const {
    return local == other.local && remote == other.remote;
  }
};

// Where an address handle or a connected queue pair leads.
struct Path {
  ibv_ah_attr attr{};
  Route route;                    // With a refusal only its remote end is set.
  const char* refusal = nullptr;  // Why no connection can be made this way, if so.
};

Path resolve_path(const Device& device, const ibv_ah_attr& attr);

// From each IPv4 address of the interface behind an iWARP port to itself.
std::vector<Route> iwarp_loopback_routes(const Device& device, uint8_t port);

// The valid entries of every port's GID table.
std::vector<ibv_gid_entry> gid_table(const Device& device);

}  // namespace verbshim
