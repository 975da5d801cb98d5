#pragma once

#include <string_view>

#include "tools/reports.h"

// What this machine has: libibverbs, the plugin and devices.
namespace verbshim::tools {

inline constexpr std::string_view kPluginStem = "libverbshim-rdmav";

// The one that this process has loaded.
Libibverbs find_libibverbs();
// Any other, without loading it.
Libibverbs inspect_libibverbs(const std::string& path);

// The name by which a libibverbs asks for the plugin.
std::string plugin_file(unsigned private_abi);

// The variable in which libibverbs looks for more drivers. It reads only one of two.
const char* drivers_variable();

struct DriverLine {
  std::string file;
  std::string driver;  // "verbshim", or the start of the plugin's path.
};

// Where a driver file in `folder` names the plugin. Both fields are empty if none does.
DriverLine find_driver_line(const std::string& folder);

// Quotes `text` where that is needed, for a command that the user is advised to type.
std::string shell_word(const std::string& text);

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
