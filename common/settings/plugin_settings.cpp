#include "common/settings/plugin_settings.h"

#include <atomic>
#include <cerrno>
#include <functional>

#include "common/settings/resolve.h"

namespace verbshim {
namespace {

// Keeps hashes in atomics, so that there is no lock to inherit at fork and nothing to destroy.
bool is_new(const std::string& message) {
  static constinit std::array<std::atomic<size_t>, 256> seen{};
  const size_t hash = std::hash<std::string>()(message) | 1U;
  for (auto& slot : seen) {
    size_t held = 0;
    if (slot.compare_exchange_strong(held, hash)) return true;
    if (held == hash) return false;
  }
  return true;
}

}  // namespace

Options load_options(const char* device) {
  const int saved_errno = errno;
  const settings::Resolved resolved = settings::resolve(settings::program_name(), device);
  set_log_level(resolved.values.log);
  for (const auto& [level, message] : resolved.problems) {
    if (is_new(message)) log(level, "%s", message.c_str());
  }
  errno = saved_errno;
  return static_cast<const Options&>(resolved.values);
}

}  // namespace verbshim
