#pragma once

#include "tools/exit_code.h"
#include "tools/hosts/host.h"
#include "tools/outcome.h"

namespace verbshim::tools {

// Arrays of two hold the client's, then the server's.
inline constexpr std::array<const char*, 2> kRoles{"client", "server"};

// One test, as each end saw it.
struct Trial {
  std::string name;
  std::array<Outcome, 2> ends;

  [[nodiscard]] bool passed() const { return ends[0].passed() && ends[1].passed(); }
};

// What two hosts found out together. Both have the same.
struct Findings {
  std::array<std::optional<Host>, 2> hosts;  // Empty for one that was not heard.
  std::vector<Trial> trials;
  std::vector<Advice> problems;
  ExitCode code = kFaultFound;
};

std::string summary_of(const Trial& trial);
Words log_of(const Trial& trial);

void print_host(const Host& host);
void print_hosts(const Findings& findings);
// A line for each trial, with the logs of those that failed.
void print_trials(const std::vector<Trial>& trials);

}  // namespace verbshim::tools
