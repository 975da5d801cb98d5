#pragma once

#include "tools/hosts/session.h"

namespace verbshim::tools {

// How to find the other end. With no `host` and no `serve` it is on this host.
struct Meeting {
  std::string host;  // The server's name, for a client.
  bool serve = false;
  std::string bind;  // Where a server listens. Empty for every address.
  int tcp_port = 18520;

  [[nodiscard]] bool is_between_hosts() const { return serve || !host.empty(); }
};

// Meets the other end, and runs `tests` at this one if the two can talk at all. Where `meeting`
// names no other host, a second process of this one is the server.
Findings meet(const Meeting& meeting, Purpose purpose, const PortChoice& choice,
              const std::function<void(Session&)>& tests);

}  // namespace verbshim::tools
