#pragma once

#include <string>
#include <utility>
#include <vector>

#include "tools/exit_code.h"

namespace verbshim::tools {

struct RunRequest {
  std::vector<std::pair<std::string, std::string>> variables;
  std::vector<std::string> command;
};

ExitCode run(const RunRequest& request);  // Returns only if the program could not be started.

}  // namespace verbshim::tools
