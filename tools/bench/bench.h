#pragma once

#include "tools/bench/load.h"
#include "tools/hosts/meeting.h"

namespace verbshim::tools {

struct BenchRequest {
  static constexpr int kMaxRounds = 25;
  static constexpr int kMaxMilliseconds = 5000;

  PortChoice choice;
  Meeting meeting;
  int rounds = 3;
  int milliseconds = 300;  // Of each figure in each round.
};

struct Measure {
  const char* key;  // In JSON.
  const char* heading;
  Load load;
  double (*from_rate)(double messages_per_second);
};

extern const std::array<Measure, 3> kMeasures;

struct Figure {
  double median;
  double lowest;
  double highest;
};

struct BenchRow {
  std::string key;
  std::string name;
  std::array<Figure, 3> figures;  // In the order of kMeasures.
};

struct BenchReport {
  Findings findings;  // With only the trials that failed.
  bool is_between_hosts = false;
  uint32_t rounds = 0;
  uint32_t milliseconds = 0;
  std::vector<BenchRow> rows;  // The first is the bare device's RC.
};

ExitCode benchmark(const BenchRequest& request, Format format);

void print_text(const BenchReport& report);
void print_json(const BenchReport& report);

}  // namespace verbshim::tools
