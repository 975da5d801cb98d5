#pragma once

#include <string>
#include <vector>

#include "common/counter_file.h"

namespace verbshim::tools {

struct DeviceCounters {
  std::string device;
  std::array<uint64_t, kCounterFields.size()> values{};  // In that table's order.
};

struct ProcessCounters {
  enum class Access { granted, no_process, denied };

  int pid = 0;
  Access access = Access::granted;
  std::string program;
  std::vector<DeviceCounters> devices;
  uint32_t unlisted = 0;          // Live queues whose counters are left out.
  bool has_foreign_file = false;  // One of another version, or one that only has the name.
};

std::vector<int> list_processes();

// Root runs this on any user's processes, so nothing that they hold is trusted.
ProcessCounters read_counters(int pid);

}  // namespace verbshim::tools
