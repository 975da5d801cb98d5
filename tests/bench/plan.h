#pragma once

#include <cstdio>
#include <vector>

#include "tests/bench/link.h"

namespace verbshim::bench {

struct Work {
  std::string kind;
  uint32_t number;
};

// What the command line asks for.
struct Plan {
  std::vector<std::string> links;
  std::vector<Work> works;
  uint32_t capacity = 4096;
  uint32_t window = 128;
  uint32_t receives = 256;
  uint32_t connections = 1;
  uint32_t rounds = 5;
  uint32_t total = 0;
  uint32_t slice = 40;
  uint32_t free_cpus = 0;

  [[nodiscard]] LinkShape shape(Site site) const { return {site, capacity, window, receives}; }
};

inline void print(const std::string& work, uint32_t number, const std::string& link, double value) {
  std::printf("%s,%u,%s,%.9g\n", work.c_str(), number, link.c_str(), value);
  std::fflush(stdout);
}

}  // namespace verbshim::bench
