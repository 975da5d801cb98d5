#pragma once

#include <string>
#include <utility>
#include <vector>

namespace verbshim::tools {

enum ExitCode {
  kSuccess = 0,
  kFaultFound = 1,
  kBadUsage = 2,
  kNothingThere = 3,
  // Those of env(1), which keep clear of a program's own.
  kCannotPrepare = 125,
  kCannotExecute = 126,
  kNoSuchProgram = 127,
};

enum class Format { text, json };

struct StatusRequest {
  std::string device;   // Empty for all.
  std::string program;  // Empty for one that no section names.
};

struct RunRequest {
  std::vector<std::pair<std::string, std::string>> variables;
  std::vector<std::string> command;
};

struct CheckRequest {
  std::string device;  // Empty for all.
  int port = 0;        // Zero for the first active one.
  int gid_index = -1;  // Negative for the most suitable one.
};

struct StatsRequest {
  int pid = 0;  // Zero for all.
  bool watch = false;
  int interval_seconds = 1;
  int count = 0;  // Zero for no end.
};

ExitCode status(const StatusRequest& request, Format format);
ExitCode run(const RunRequest& request);  // Returns only if the program could not be started.
ExitCode check(const CheckRequest& request, Format format);
ExitCode stats(const StatsRequest& request, Format format);

}  // namespace verbshim::tools
