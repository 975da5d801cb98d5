#include "emul/cm/listeners.h"

#include <cstring>

namespace verbshim {

bool Listeners::take(uint16_t port) {
  const Guard guard(lock_);
  if (!ports_.contains(port)) {
    Port held;
    const int error = listen(held, port);
    if (error == EADDRINUSE || error == EADDRNOTAVAIL) return false;
    check(error);
    ports_[port] = std::move(held);
  }
  ++ports_[port].users;
  return true;
}

// Returns an errno.
int Listeners::listen(Port& held, uint16_t port) {
  held.id = CmId(channel, device_);
  if (!is_infiniband(device_)) {
    // Peers on iWARP are found through the IPv4 neighbour table, and some kernels lack IPv6.
    const int error = held.id.listen_everywhere(port, !device_.is_iwarp());
    if (error != EAFNOSUPPORT) return error;
    held.id = CmId(channel, device_);
    return held.id.listen_everywhere(port, false);
  }
  if (const int error = held.id.listen_on_infiniband({}, port)) return error;
  // In the UDP port space the kernel finds no device for a listener on every GID.
  for (uint8_t link = 1; link != 0 && link <= device_.limits().phys_port_cnt; ++link) {
    CmId& teller = held.gid_tellers.emplace_back(channel, RDMA_PS_UDP);
    const int error = teller.listen_on_infiniband(infiniband_loopback_route(device_, link), port);
    if (error == EADDRINUSE || error == EADDRNOTAVAIL) return error;
    if (error != 0) {
      log(LogLevel::info, "%s: peers cannot reach port %u by its LID alone: %s", device_.name(),
          link, strerror(error));
    }
  }
  return 0;
}

}  // namespace verbshim
