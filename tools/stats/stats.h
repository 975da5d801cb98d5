#pragma once

#include "tools/counter_reader.h"
#include "tools/exit_code.h"
#include "tools/reports.h"

namespace verbshim::tools {

struct StatsRequest {
  int pid = 0;  // Zero for all.
  bool watch = false;
  bool prometheus = false;
  double interval_seconds = 1;
  int count = 0;  // Zero for no end.
};

struct StatsReport {
  double seconds_since_epoch = 0;
  std::vector<ProcessCounters> processes;
  uint64_t unreadable_processes = 0;
  std::vector<Advice> problems;
};

ExitCode stats(const StatsRequest& request, Format format);

// IPv4 in its usual form, and anything else as IPv6.
std::string address_text(const std::array<uint8_t, 16>& gid);

void print_prometheus(const StatsReport& report);
void print_text(const StatsReport& report);
void print_json(const StatsReport& report);

}  // namespace verbshim::tools
