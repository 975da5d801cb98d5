#pragma once

#include <optional>

#include "tools/reports.h"

// The devices that pool_standby names.
namespace verbshim::tools {

struct Standby {
  std::string name;     // As the device spells it, if there is one.
  std::string address;  // Empty if there is a problem.
  std::optional<Advice> problem;
};

// `names` is the pool_standby of `device`. One that means the device itself is left out.
std::vector<Standby> examine_standbys(const Device& device, const std::vector<std::string>& names);

// Why those of them that cannot work cannot.
std::vector<Advice> standby_problems(const Device& device, const std::vector<std::string>& names);

}  // namespace verbshim::tools
