#pragma once

#include "common/settings/settings_file.h"

namespace verbshim::settings {

inline constexpr const char* kSystemFile = "/etc/verbshim.conf";
inline constexpr const char* kFileVariable = "VERBSHIM_CONFIG";
inline constexpr const char* kDefaultOrigin = "default";

struct Resolved {
  Values values;
  std::vector<std::string> origins;  // In the order of catalog().
  std::vector<Problem> problems;
  std::string file;
};

// The settings of `program` on `device`. Sections for an empty name do not apply.
// From weakest to strongest: default, global, device, program, program and device, environment.
Resolved resolve(const std::string& program, const std::string& device);

// The name that [program NAME] matches in this process.
std::string program_name();

}  // namespace verbshim::settings
