#include "tools/status/status.h"

#include <unistd.h>

#include <cstdlib>

#include "common/settings/resolve.h"
#include "tools/features.h"
#include "tools/installation.h"

namespace verbshim::tools {
namespace {

std::vector<SettingState> describe(const settings::Resolved& resolved) {
  std::vector<SettingState> states;
  for (const settings::Setting& setting : settings::catalog()) {
    states.push_back({std::string(setting.key), setting.codec.format(resolved.values),
                      resolved.origins[states.size()]});
  }
  return states;
}

void add_once(std::vector<Advice>& problems, const Advice& advice) {
  const auto same = [&](const Advice& known) {
    return advice.problem.find(known.problem) != std::string::npos;
  };
  if (std::none_of(problems.begin(), problems.end(), same)) problems.push_back(advice);
}

// Finds out by making an object as `program` would, not by working it out from the settings.
FeatureState examine(const Feature& feature, const DeviceStatus& status, std::string program,
                     StatusReport& report) {
  const ChildResult child = in_child([&] {
    program_invocation_short_name = program.data();
    setenv("VERBSHIM_LOG", "info", 1);
    const Workbench bench(open_device(status.device.name));
    try {
      return Words{"made", feature.probe(bench)};
    } catch (const std::exception& refusal) {
      return Words{"refused", refusal.what()};
    }
  });
  for (const std::string& line : child.log) {
    if (line.starts_with("verbshim: error") || line.starts_with("verbshim: warning")) {
      add_once(report.problems, {line, ""});
    }
  }
  if (!child.error.empty()) {
    add_once(report.problems, {"Cannot examine " + status.device.name + ": " + child.error + ".",
                               "See whether ibv_devinfo works for this user."});
    return {feature.key, "unknown", child.error};
  }
  const bool made = child.answer.at(0) == "made";
  const std::string remark = child.answer.size() > 1 ? child.answer[1] : "";
  if (made && child.logged(feature.evidence)) return {feature.key, "emulated", remark};
  // A UD queue pair that the device made is not reliable.
  if (made && feature.key != std::string_view("rd")) return {feature.key, "native", ""};
  if (report.plugin.empty()) return {feature.key, "off", "the plugin is not loaded"};
  const SettingState& setting =
      status.settings[settings::find_setting(feature.key) - settings::catalog().data()];
  if (setting.value == "off") {
    return {feature.key, "off", setting.key + " = off (" + setting.origin + ")"};
  }
  if (setting.key == "xrc" && setting.value == "auto" && status.device.transport != "RoCE") {
    return {feature.key, "off", "xrc = auto emulates it only on RoCE"};
  }
  return {feature.key, "off", made ? "the plugin cannot provide it here" : remark};
}

void find_plugin(const Survey& found, StatusReport& report) {
  report.plugin = found.plugin;
  if (!found.plugin.empty()) return;
  const std::string loadable = trace_loading(report.libibverbs, report.problems);
  if (found.devices.empty()) {
    report.plugin = loadable;
  } else if (!loadable.empty()) {
    report.problems.push_back(
        {"libibverbs read no driver file, because a library in this process claims every device.",
         "Start programs with: verbshim run -- PROGRAM"});
  }
}

}  // namespace

ExitCode status(const StatusRequest& request, Format format) {
  const Survey found = survey(request.device);
  const settings::Resolved general = settings::resolve(request.program, "");
  StatusReport report;
  report.libibverbs = find_libibverbs();
  report.settings_file = general.file;
  report.settings_file_exists = access(general.file.c_str(), F_OK) == 0;
  report.settings = describe(general);
  report.problems = found.problems;
  find_plugin(found, report);
  for (const settings::Problem& problem : general.problems) {
    report.problems.push_back({problem.message, ""});
  }
  for (const Device& device : found.devices) {
    DeviceStatus state{device, {}, describe(settings::resolve(request.program, device.name))};
    for (const Feature& feature : kFeatures) {
      state.features.push_back(examine(feature, state, request.program, report));
    }
    report.devices.push_back(std::move(state));
  }
  print(report, format);
  if (report.devices.empty()) return kNothingThere;
  return report.problems.empty() ? kSuccess : kFaultFound;
}

}  // namespace verbshim::tools
