#pragma once

#include <stdexcept>

#include "tools/verbs/route.h"

namespace verbshim::tools {

// What was sent got no answer.
struct NoAnswer : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct OtherEndGaveUp : std::runtime_error {
  OtherEndGaveUp() : std::runtime_error("the other end gave up") {}
};

// Where a test runs. Its two ends make the same objects and take the same steps, and each end's
// senders talk to the other's receivers. This class is loopback, where one end is both.
class TestBed {
 public:
  struct OtherPort {
    Address address;
    uint16_t lid;
    ibv_mtu mtu;
  };

  explicit TestBed(PortChoice chosen) : choice(std::move(chosen)) {}
  virtual ~TestBed() = default;

  // Gives a number, such as a queue pair's, for the one that the other end gives at this step.
  virtual uint32_t exchange(uint32_t number) { return number; }
  // Throws OtherEndGaveUp if it has. It does not wait.
  virtual void check_other_end() {}

  void wait_for_other_end() { exchange(0); }

  [[nodiscard]] Route route(ibv_context* context) const {
    Route found = find_route(context, choice);
    if (other_port) {
      found.address.grh.dgid = other_port->address.gid();
      found.address.dlid = other_port->lid;
      found.mtu = std::min(found.mtu, other_port->mtu);
    }
    return found;
  }

  PortChoice choice;
  std::optional<OtherPort> other_port;  // Empty in loopback.
  bool is_server = false;
  PortRange cm_ports{};  // Where the RDMA CM may listen. Port 0 is any.
};

}  // namespace verbshim::tools
