#pragma once

#include <map>

#include "emul/cm.h"
#include "emul/options.h"
#include "emul/pool/wire.h"

namespace verbshim {

// A port has one listener and 16 bits to a number's 24, so an endpoint listens on one of a few
// ports that its number selects, and senders try them in turn.
inline uint8_t port_choices(wire::Service service) { return service == wire::Service::rd ? 4 : 1; }
inline uint32_t port_count(const PortRange& range) { return range.last - range.first + 1U; }
inline uint16_t port_for(const PortRange& range, uint32_t number, uint8_t choice) {
  const uint32_t count = port_count(range);
  return static_cast<uint16_t>(range.first + (number + choice * (count / 4 + 1)) % count);
}

// The ports on which one pool listens, on every address of the host.
class Listeners {
 public:
  Listeners(const Device& device, CmChannel& channel) : device_(device), channel_(channel) {}

  [[nodiscard]] bool has(uint16_t port) const { return ports_.contains(port); }
  // Zero if there is none.
  [[nodiscard]] uint16_t any() const { return ports_.empty() ? 0 : ports_.begin()->first; }
  // Returns false if someone else has the port.
  bool take(uint16_t port);
  void release(uint16_t port);

 private:
  struct Port {
    CmId id;
    unsigned users = 0;
  };

  const Device& device_;
  CmChannel& channel_;
  std::map<uint16_t, Port> ports_;
};

}  // namespace verbshim
