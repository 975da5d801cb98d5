#include "emul/cm/listeners.h"

namespace verbshim {

uint16_t Listeners::any() {
  const Guard guard(lock_);
  return ports_.empty() ? 0 : ports_.begin()->first;
}

bool Listeners::take(uint16_t port) {
  const Guard guard(lock_);
  if (!ports_.contains(port)) {
    CmId id;
    const auto listen = [&](bool with_ipv6) {
      id = CmId(channel, device_);
      return id.listen_everywhere(port, with_ipv6);
    };
    // Peers on iWARP are found through the IPv4 neighbour table, and some kernels lack IPv6.
    int error = listen(!device_.is_iwarp());
    if (error == EAFNOSUPPORT) error = listen(false);
    if (error == EADDRINUSE || error == EADDRNOTAVAIL) return false;
    check(error);
    ports_[port].id = std::move(id);
  }
  ++ports_[port].users;
  return true;
}

void Listeners::release(uint16_t port) {
  const Guard guard(lock_);
  const auto found = ports_.find(port);
  if (--found->second.users == 0) ports_.erase(found);
}

}  // namespace verbshim
