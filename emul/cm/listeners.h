#pragma once

#include <map>

#include "common/lock.h"
#include "emul/device/rdma_cm.h"

namespace verbshim {

inline uint32_t port_count(const PortRange& range) { return range.last - range.first + 1U; }

// A port has one listener, and 16 bits where a queue pair's number has 24. So an endpoint listens
// on one of a few ports that its number selects, and senders try each choice in turn.
inline uint16_t port_for(const PortRange& range, uint32_t number, uint8_t choice) {
  const uint32_t count = port_count(range);
  return static_cast<uint16_t>(range.first + (number + choice * (count / 4 + 1)) % count);
}

// Owns one pool's RDMA CM event channel, and its listeners on every address of the host. Calls may
// sleep, so they are made without the data lock.
class Listeners {
 public:
  explicit Listeners(const Device& device) : device_(device) {}

  CmChannel channel;  // The pool's connections report on it too.

  // One of the ports, or zero if there is none.
  uint16_t any() {
    const Guard guard(lock_);
    return ports_.empty() ? 0 : ports_.begin()->first;
  }
  bool holds(uint16_t port) {
    const Guard guard(lock_);
    return ports_.contains(port);
  }
  // Whether the pool has as many ports as it should take while it can help it.
  bool has_its_share(const PortRange& range) {
    const Guard guard(lock_);
    return ports_.size() >= std::max(port_count(range) / kShares, 1U);
  }
  // Counts a user of the port. Returns false if someone else has it.
  bool take(uint16_t port);
  void release(uint16_t port) {
    const Guard guard(lock_);
    const auto found = ports_.find(port);
    if (--found->second.users == 0) ports_.erase(found);
  }

 private:
  static constexpr uint32_t kShares = 64;

  struct Port {
    CmId id;
    std::vector<CmId> gid_tellers;  // On InfiniBand, one for each of the adapter's ports.
    unsigned users = 0;
  };

  int listen(Port& held, uint16_t port);

  const Device& device_;
  Lock lock_;  // Guards `ports_`.
  std::map<uint16_t, Port> ports_;
};

}  // namespace verbshim
