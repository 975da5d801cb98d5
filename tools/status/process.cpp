#include "tools/counter_reader.h"
#include "tools/status/status.h"

namespace verbshim::tools {
namespace {

Advice explain_missing_settings(const ProcessCounters& process) {
  const std::string name = "Process " + std::to_string(process.pid);
  if (process.access == ProcessCounters::Access::no_process) {
    return {"There is no process " + std::to_string(process.pid) + ".", ""};
  }
  if (process.access == ProcessCounters::Access::denied) {
    return {name + " is closed to this user.", "Ask as its user, or as root."};
  }
  if (process.has_older_plugin) {
    return {name + " has an older plugin, which does not show its settings.", "Start it again."};
  }
  if (process.has_foreign_file) {
    return {name + " has settings that this version cannot read.",
            "Use the verbshim command that came with its plugin."};
  }
  return {name + " has not loaded the plugin, or has opened no device.",
          "verbshim status -- PROGRAM shows whether a program would load it."};
}

}  // namespace

ExitCode process_status(int pid, Format format) {
  const ProcessCounters process = read_counters(pid);
  ProcessReport report{pid, process.program, {}, {}};
  for (const LoadedSettings& loaded : process.settings) {
    report.devices.push_back({loaded.device, loaded.file, {}});
    for (const auto& [key, value, origin] : loaded.settings) {
      report.devices.back().settings.push_back({key, value, origin});
    }
    for (const std::string& problem : loaded.problems) add_once(report.problems, {problem, ""});
  }
  if (process.unlisted_settings != 0) {
    report.problems.push_back(
        {std::to_string(process.unlisted_settings) + " more devices are left out.", ""});
  }
  if (report.devices.empty()) report.problems.push_back(explain_missing_settings(process));
  print(report, format);
  if (report.devices.empty() && process.access != ProcessCounters::Access::denied) {
    return kNothingThere;
  }
  return report.problems.empty() ? kSuccess : kFaultFound;
}

}  // namespace verbshim::tools
