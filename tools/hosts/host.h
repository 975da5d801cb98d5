#pragma once

#include "tools/reports.h"
#include "tools/verbs/test_bed.h"

namespace verbshim::tools {

// What one end tells the other about itself.
struct Host {
  std::string version;
  std::string system;
  std::string processor;
  std::string locked_memory_limit;
  Libibverbs libibverbs;
  std::string plugin;  // Empty if programs there load none.

  Device device;
  std::optional<TestBed::OtherPort> port;  // Empty if it has none to use; `problems` says why.
  std::string port_description;
  std::string address_kind;  // As in Route.
  bool has_srq = false;

  PortRange pool_ports{};
  std::vector<Subnet> pool_allow;
  std::vector<Address> standbys;
  Words settings;  // Those that are not the default, as KEY = VALUE.
  std::vector<Advice> problems;
};

// A check is of the host as programs find it. A benchmark takes the command's own plugin if
// programs load none, and looks at no standby.
enum class Purpose { check, bench };

// Settles what `choice` leaves open, preferring the port that has the address `local`.
Host describe_this_host(Purpose purpose, PortChoice& choice, const Address& local);

}  // namespace verbshim::tools
