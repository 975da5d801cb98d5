#pragma once

#include "tools/counter_reader.h"
#include "tools/exit_code.h"
#include "tools/reports.h"

namespace verbshim::tools {

struct StatsRequest {
  int pid = 0;  // Zero for all.
  bool watch = false;
  int interval_seconds = 1;
  int count = 0;  // Zero for no end.
};

struct StatsReport {
  double seconds_since_epoch = 0;
  std::vector<ProcessCounters> processes;
  std::vector<Advice> problems;
};

ExitCode stats(const StatsRequest& request, Format format);

void print_text(const StatsReport& report);
void print_json(const StatsReport& report);

}  // namespace verbshim::tools
