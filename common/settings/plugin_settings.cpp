#include "common/settings/plugin_settings.h"

#include <cerrno>

#include "common/loaded_settings.h"
#include "common/settings/resolve.h"

namespace verbshim {
namespace {

LoadedSettings as_loaded(const char* device, const settings::Resolved& resolved) {
  LoadedSettings loaded{.device = device, .file = resolved.file, .settings = {}, .problems = {}};
  for (const settings::Setting& setting : settings::catalog()) {
    loaded.settings.push_back({std::string(setting.key), setting.codec.format(resolved.values),
                               resolved.origins[loaded.settings.size()]});
  }
  for (const settings::Problem& problem : resolved.problems) {
    loaded.problems.push_back(problem.message);
  }
  return loaded;
}

}  // namespace

Options load_options(const char* device) {
  const int saved_errno = errno;
  const settings::Resolved resolved = settings::resolve(settings::program_name(), device);
  set_log_level(resolved.values.log);
  set_log_target(resolved.values.log_to);
  set_thread_placement(resolved.values.thread_cpus);
  // Whoever has changed a setting wants to see whether a message still comes.
  if (publish_settings(as_loaded(device, resolved))) restart_log();
  for (const auto& [level, message] : resolved.problems) log_once(level, message);
  errno = saved_errno;
  return static_cast<const Options&>(resolved.values);
}

}  // namespace verbshim
