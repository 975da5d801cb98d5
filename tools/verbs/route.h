#pragma once

#include <netinet/in.h>

#include <optional>

#include "common/options.h"
#include "tools/verbs/workbench.h"

namespace verbshim::tools {

// An IP address or a GID. IPv4 is held in its mapped form.
struct Address {
  in6_addr bytes{};

  static Address of(const ibv_gid& gid);
  static Address of(const sockaddr& socket_address);
  static std::optional<Address> parse(const std::string& text);

  [[nodiscard]] bool is_ipv4() const { return IN6_IS_ADDR_V4MAPPED(&bytes); }
  [[nodiscard]] bool is_link_local() const { return IN6_IS_ADDR_LINKLOCAL(&bytes); }
  // Ends talk only if their addresses are of one kind. A higher rank is the likelier to be used.
  [[nodiscard]] int rank() const { return is_ipv4() ? 3 : is_link_local() ? 1 : 2; }
  [[nodiscard]] std::string kind() const {
    return is_ipv4() ? "IPv4" : is_link_local() ? "link-local IPv6" : "global IPv6";
  }
  [[nodiscard]] bool is_within(const Subnet& subnet) const;
  [[nodiscard]] ibv_gid gid() const;
  [[nodiscard]] std::string text() const;
  bool operator==(const Address& other) const { return IN6_ARE_ADDR_EQUAL(&bytes, &other.bytes); }
};

inline int mtu_bytes(ibv_mtu mtu) { return 128 << mtu; }

struct PortChoice {
  std::string device;  // Empty if none was named.
  int port = 0;        // Zero for the first active one.
  int gid_index = -1;  // Negative for the most suitable one.
};

// The way from a port to itself, or to another.
struct Route {
  ibv_ah_attr address;
  ibv_mtu mtu;
  Address source;    // The GID, which on iWARP is a MAC address.
  std::string kind;  // RoCE v2, RoCE v1, iWARP or InfiniBand.
  std::string description;
};

// To the port itself. Where `choice` leaves the GID open, `preferred` is taken if the port has it.
Route find_route(ibv_context* context, const PortChoice& choice, const Address& preferred = {});

inline constexpr uint32_t kQkey = 0x76736869;

// Takes a queue pair of any type from RESET to where it works. UD has no `peer`.
void activate(ibv_qp* qp, const Route& route, uint32_t peer = 0);

}  // namespace verbshim::tools
