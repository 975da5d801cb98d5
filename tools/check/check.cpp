#include "tools/check/check.h"

#include <sys/resource.h>
#include <sys/utsname.h>

#include <cstdlib>

#include "common/settings/catalog.h"
#include "common/settings/values.h"
#include "tools/features.h"
#include "tools/installation.h"

namespace verbshim::tools {
namespace {

std::string describe_system() {
  utsname system{};
  uname(&system);
  return std::string(system.sysname) + " " + system.release + " " + system.machine;
}

std::string locked_memory_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  if (limit.rlim_cur == RLIM_INFINITY) return "unlimited";
  return settings::format_number(limit.rlim_cur, settings::kBytes);
}

void start_test_of(const Feature* feature) {
  emulate_only(feature);
  setenv("VERBSHIM_LOG", "debug", 1);
}

// The test forces the emulation on, which may hide a limit that it has by default.
std::string remark_with_auto(const Feature& feature, const CheckRequest& where,
                             const std::string& plugin) {
  const ChildResult child = in_child([&] {
    start_test_of(nullptr);
    setenv(settings::variable_of(*settings::find_setting(feature.key)).c_str(), "auto", 1);
    load_plugin(plugin);
    return Words{feature.probe(Workbench(open_device(where.device)))};
  });
  return child.answer.empty() || child.answer[0].empty() ? "" : "; " + child.answer[0];
}

// A null `feature` stands for plain RC.
TestResult test(const Feature* feature, const CheckRequest& where, const std::string& plugin) {
  ChildResult child = in_child([&] {
    start_test_of(feature);
    if (feature == nullptr) return Words{test_plain_rc(where)};
    load_plugin(plugin);
    return Words{feature->test(where)};
  });
  if (child.error.empty() && feature != nullptr && !child.logged(feature->evidence)) {
    child.error = "the plugin left the work to the device";
  }
  const std::string name = feature != nullptr ? feature->key : "rc";
  if (!child.error.empty()) return {name, false, child.error, child.log};
  const bool has_auto = feature != nullptr && feature->forcing == std::string_view("always");
  return {name,
          true,
          child.answer.at(0) + (has_auto ? remark_with_auto(*feature, where, plugin) : ""),
          {}};
}

DeviceCheck check_device(const Device& device, CheckRequest where, const std::string& plugin) {
  where.device = device.name;
  const ChildResult route = in_child([&] {
    start_test_of(nullptr);
    return Words{
        find_route(open_device(device.name).get(), where.port, where.gid_index).description};
  });
  if (!route.error.empty()) return {device, "", {{"address", false, route.error, route.log}}};
  DeviceCheck result{device, route.answer.at(0), {test(nullptr, where, plugin)}};
  for (const Feature& feature : kFeatures) result.tests.push_back(test(&feature, where, plugin));
  return result;
}

}  // namespace

ExitCode check(const CheckRequest& request, Format format) {
  const Survey found = survey(request.device);
  if (found.plugin.empty()) use_own_settings_file();
  CheckReport report{.system = describe_system(),
                     .locked_memory_limit = locked_memory_limit(),
                     .libibverbs = find_libibverbs(),
                     .plugin = found.plugin.empty() ? own_plugin() : found.plugin,
                     .devices = {},
                     .problems = found.problems};
  ExitCode code = found.devices.empty() ? kNothingThere : kSuccess;
  for (const Device& device : found.devices) {
    report.devices.push_back(check_device(device, request, report.plugin));
    for (const TestResult& result : report.devices.back().tests) {
      if (!result.passed) code = kFaultFound;
    }
  }
  print(report, format);
  return code;
}

}  // namespace verbshim::tools
