#include <cstdlib>

#include "common/settings/resolve.h"
#include "tools/check/check.h"
#include "tools/installation.h"
#include "tools/machine.h"
#include "tools/standby.h"

namespace verbshim::tools {
namespace {

// The test forces the emulation on, which may hide a limit that it has by default.
std::string remark_with_auto(const Feature& feature, const std::string& device,
                             const std::string& plugin) {
  if (feature.forcing != std::string_view("always")) return "";
  const ChildResult child = in_child([&] {
    emulate_only(nullptr);
    setenv(settings::variable_of(*settings::find_setting(feature.key)).c_str(), "auto", 1);
    load_plugin(plugin);
    return Words{feature.probe(Workbench(open_device(device)))};
  });
  return child.answer.empty() || child.answer[0].empty() ? "" : "; " + child.answer[0];
}

// Adds to the report's last device.
void record(const std::string& name, const Outcome& outcome, CheckReport& report) {
  report.devices.back().tests.push_back({name, outcome.passed(), outcome.detail, outcome.log});
  if (outcome.verdict != Verdict::no_locked_memory) return;
  const std::string problem =
      "The locked-memory limit of " + report.locked_memory_limit + " is too low.";
  if (std::ranges::count(report.problems, problem, &Advice::problem) == 0) {
    report.problems.push_back({problem, kRaiseLockedMemory});
  }
}

void check_device(const PortChoice& choice, CheckReport& report) {
  TestBed bed(choice);
  const Outcome route = run_test(
      nullptr, "", [&] { return bed.route(open_device(choice.device).get()).description; });
  if (!route.passed()) return record("address", route, report);
  report.devices.back().address = route.detail;
  record("rc", run_test(nullptr, "", [&] { return test_plain_rc(bed); }), report);
  for (const Feature& feature : kFeatures) {
    Outcome outcome = run_test(&feature, report.plugin, [&] { return feature.test(bed); });
    if (outcome.passed()) outcome.detail += remark_with_auto(feature, choice.device, report.plugin);
    record(feature.key, outcome, report);
  }
}

void check_standbys(const Device& device, CheckReport& report) {
  const settings::Values values = settings::resolve(settings::program_name(), device.name).values;
  for (const Standby& standby : examine_standbys(device, values.pool_standby)) {
    Outcome outcome{Verdict::failed, "it cannot work; see below", {}};
    if (standby.problem) {
      report.problems.push_back(*standby.problem);
    } else {
      TestBed bed({.device = standby.name});
      outcome = run_test(nullptr, "", [&] { return test_rdma_cm(bed) + " at " + standby.address; });
    }
    record("standby " + standby.name, outcome, report);
  }
}

}  // namespace

ExitCode check_in_loopback(const PortChoice& choice, Format format) {
  const Survey found = survey(choice.device);
  if (found.plugin.empty()) use_own_settings_file();
  CheckReport report{.system = describe_system(),
                     .locked_memory_limit = locked_memory_limit(),
                     .libibverbs = find_libibverbs(),
                     .plugin = found.plugin.empty() ? own_plugin() : found.plugin,
                     .devices = {},
                     .problems = found.problems};
  ExitCode code = found.devices.empty() ? kNothingThere : kSuccess;
  for (const Device& device : found.devices) {
    report.devices.push_back({device, "", {}});
    check_device({device.name, choice.port, choice.gid_index}, report);
    check_standbys(device, report);
    if (!std::ranges::all_of(report.devices.back().tests, &TestResult::passed)) code = kFaultFound;
  }
  print(report, format);
  return code;
}

}  // namespace verbshim::tools
