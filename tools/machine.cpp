#include "tools/machine.h"

#include <sched.h>
#include <sys/resource.h>
#include <sys/utsname.h>

#include "common/settings/values.h"
#include "tools/child.h"

namespace verbshim::tools {

std::string describe_system() {
  utsname system{};
  uname(&system);
  return std::string(system.sysname) + " " + system.release + " " + system.machine;
}

std::string locked_memory_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  if (limit.rlim_cur == RLIM_INFINITY) return kUnlimited;
  return settings::format_number(limit.rlim_cur, settings::kBytes);
}

std::string describe_processor() {
  cpu_set_t usable{};
  sched_getaffinity(0, sizeof usable, &usable);
  std::string count = std::to_string(CPU_COUNT(&usable)) + " usable CPUs";
  const std::string facts = contents("/proc/cpuinfo");
  for (const std::string_view line : settings::split(facts, "\n")) {
    if (line.starts_with("model name") || line.starts_with("cpu\t")) {
      return std::string(settings::trim(line.substr(line.find(':') + 1))) + ", " + count;
    }
  }
  return count;
}

}  // namespace verbshim::tools
