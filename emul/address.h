#pragma once

#include <infiniband/verbs.h>
#include <netinet/in.h>

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "emul/device.h"
#include "emul/options.h"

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
};

struct Resolution {
  std::optional<Route> route;
  const char* refusal = nullptr;  // Why there is none.
};

// Turns what an address handle or a connected queue pair was given into IP addresses.
Resolution resolve(const Device& device, const ibv_ah_attr& attr);

// From each IPv4 address of the interface behind an iWARP port to itself.
std::vector<Route> iwarp_loopback_routes(const Device& device, uint8_t port);

// The valid entries of every port's GID table.
std::vector<ibv_gid_entry> gid_table(const Device& device);

}  // namespace verbshim
