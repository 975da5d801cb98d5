#pragma once

#include "tools/reports.h"

// What this machine has: libibverbs, the plugin and devices.
namespace verbshim::tools {

Libibverbs find_libibverbs();

// The plugin that was built or installed along with this command. Throws if it is missing.
std::string own_plugin();

// Points VERBSHIM_CONFIG at the settings file under this command's prefix, unless it is set or
// there is a file in /etc.
void use_own_settings_file();

// For a child process. Throws with the loader's message.
void load_plugin(const std::string& path);

// What an ordinary program gets from libibverbs.
struct Survey {
  std::string plugin;  // Empty if it was not loaded. Without devices no provider is.
  std::vector<Device> devices;
  std::vector<Advice> problems;  // Why there are no devices.
};

// An empty `device` stands for all.
Survey survey(const std::string& device);

// Finds the plugin as libibverbs would. Returns its path, or adds to `problems` why it cannot.
std::string trace_loading(const Libibverbs& libibverbs, std::vector<Advice>& problems);

}  // namespace verbshim::tools
