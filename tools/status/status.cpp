#include "tools/status/status.h"

#include <unistd.h>

#include <cstdlib>
#include <optional>

#include "common/settings/resolve.h"
#include "tools/features.h"
#include "tools/installation.h"
#include "tools/linkage.h"
#include "tools/output/text.h"
#include "tools/standby.h"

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

void find_plugin(const Survey& found, const Linkage& linkage, StatusReport& report) {
  report.plugin = found.plugin;
  if (!found.plugin.empty()) return;
  const std::string loadable = trace_loading(report.libibverbs, report.problems);
  if (found.devices.empty()) {
    report.plugin = loadable;
  } else if (!loadable.empty()) {
    std::string claimant = linkage.vendors.empty() ? "a library in this process" : "";
    for (const std::string& vendor : linkage.vendors) {
      claimant += (claimant.empty() ? "" : " or ") + vendor;
    }
    report.problems.push_back(
        {"libibverbs read no driver file, because " + claimant + " claims every device.",
         "Start programs with: verbshim run -- PROGRAM"});
  }
}

// This process has the target's libibverbs by now, but not its C++ library or its search path.
bool target_can_load_plugin(const Linkage& linkage, StatusReport& report) {
  const std::string unmet = unmet_need(linkage.binary, linkage.libibverbs, report.plugin);
  if (unmet.empty()) return true;
  report.plugin.clear();
  report.problems.push_back(
      {"The plugin cannot load among this program's libraries: " + unmet + ".",
       "Update that library, or build verbshim against it."});
  return false;
}

std::optional<Advice> why_no_plugin_can_load(const Linkage& linkage) {
  switch (linkage.kind) {
    case Linkage::Kind::not_dynamic:
      return Advice{linkage.binary + " is not a dynamically linked program for this machine.",
                    "Link it with the shared libibverbs."};
    case Linkage::Kind::renamed:
      return Advice{linkage.binary + " brings a renamed copy of libibverbs, which the plugin " +
                        "cannot serve: " + linkage.libibverbs + ".",
                    "Use a build that links libibverbs.so.1."};
    case Linkage::Kind::not_found:
      return Advice{linkage.binary + " finds no libibverbs.so.1.", "Install rdma-core."};
    default:
      return std::nullopt;
  }
}

// Returns the devices on which this process finds what the target would.
std::vector<Device> examine_loading(const StatusRequest& request, const Linkage& linkage,
                                    StatusReport& report) {
  const Survey found = survey(request.device);
  report.libibverbs = find_libibverbs();
  report.problems = found.problems;
  find_plugin(found, linkage, report);
  const bool has_target = !linkage.binary.empty();
  if (has_target && !report.plugin.empty() && !target_can_load_plugin(linkage, report)) return {};
  return found.devices;
}

void examine_device(const Device& device, const std::string& program, StatusReport& report) {
  const settings::Resolved resolved = settings::resolve(program, device.name);
  DeviceStatus state{device, {}, describe(resolved)};
  for (const Feature& feature : kFeatures) {
    state.features.push_back(examine(feature, state, program, report));
  }
  report.devices.push_back(std::move(state));
  for (const Advice& advice : standby_problems(device, resolved.values.pool_standby)) {
    add_once(report.problems, advice);
  }
}

}  // namespace

void add_once(std::vector<Advice>& problems, const Advice& advice) {
  const auto same = [&](const Advice& known) {
    return advice.problem.find(known.problem) != std::string::npos;
  };
  if (std::none_of(problems.begin(), problems.end(), same)) problems.push_back(advice);
}

ExitCode status(const StatusRequest& request, Format format) {
  StatusReport report;
  Linkage linkage;
  std::optional<Advice> obstacle;
  if (!request.target.empty()) {
    const std::string path = find_program(request.target);
    if (path.empty()) {
      print_error("there is no program " + request.target);
      return kNothingThere;
    }
    resume_after_restart();
    linkage = examine_linkage(path);
    obstacle = why_no_plugin_can_load(linkage);
    if (!obstacle) restart_with(linkage);
    report.target = {linkage.binary, linkage.kind == Linkage::Kind::linked};
  }
  std::vector<Device> devices;
  if (obstacle) {
    report.problems.push_back(*obstacle);
  } else {
    devices = examine_loading(request, linkage, report);
  }

  const settings::Resolved general = settings::resolve(request.program, "");
  report.settings_file = general.file;
  report.settings_file_exists = access(general.file.c_str(), F_OK) == 0;
  report.settings = describe(general);
  for (const settings::Problem& problem : general.problems) {
    report.problems.push_back({problem.message, ""});
  }
  for (const Device& device : devices) examine_device(device, request.program, report);
  print(report, format);
  if (!request.target.empty() && report.plugin.empty()) return kFaultFound;
  if (report.devices.empty()) return kNothingThere;
  return report.problems.empty() ? kSuccess : kFaultFound;
}

}  // namespace verbshim::tools
