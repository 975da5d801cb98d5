#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/counter_file.h"
#include "common/loaded_settings.h"

namespace verbshim::tools {

struct DeviceCounters {
  std::string device;
  // In that table's order. Empty where the process's plugin is older than the counter.
  std::array<std::optional<uint64_t>, kCounterFields.size()> values{};
  std::vector<PeerPath> paths = {};
};

struct ProcessCounters {
  enum class Access { granted, no_process, denied };

  int pid = 0;
  Access access = Access::granted;
  std::string program;
  std::vector<DeviceCounters> devices;
  // For each device that the process has opened, by name, whether or not anything is emulated
  // there.
  std::vector<LoadedSettings> settings;
  uint32_t unlisted_settings = 0;  // Devices whose settings are left out.
  uint32_t unlisted = 0;           // Live queues whose counters are left out.
  uint32_t unlisted_paths = 0;
  bool has_older_plugin = false;  // It lacks some counters, and publishes no settings.
  bool has_foreign_file = false;  // One of a later version, or one that only has the name.
};

std::vector<int> list_processes();

// Root runs this on any user's processes, so nothing that they hold is trusted.
ProcessCounters read_counters(int pid);

}  // namespace verbshim::tools
