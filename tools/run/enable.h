#pragma once

#include <string>

#include "tools/exit_code.h"

// Switches the plugin on and off for a libibverbs that lives under a prefix of its own.
// An empty `prefix` stands for the active conda environment.
namespace verbshim::tools {

ExitCode enable(const std::string& prefix);
ExitCode disable(const std::string& prefix);

}  // namespace verbshim::tools
