#include "tools/output/json.h"
#include "tools/status/status.h"

namespace verbshim::tools {
namespace {

Json json_of(const std::vector<SettingState>& settings) {
  Json json;
  for (const auto& [key, value, origin] : settings)
    json[key] = {{"value", value}, {"origin", origin}};
  return json;
}

Json json_of(const TargetState& target) {
  if (target.binary.empty()) return {};
  return {{"path", target.binary}, {"links_libibverbs", target.links_libibverbs}};
}

}  // namespace

void print_json(const StatusReport& report) {
  Json devices = Json::array();
  for (const DeviceStatus& status : report.devices) {
    Json device = json_of(status.device);
    for (const auto& [feature, state, reason] : status.features) {
      device[feature] = {{"state", state}, {"reason", or_null(reason)}};
    }
    device["settings"] = json_of(status.settings);
    devices.push_back(device);
  }
  emit(
      {{"version", VERBSHIM_VERSION},
       {"program", json_of(report.target)},
       {"libibverbs", report.libibverbs.path.empty() ? Json() : json_of(report.libibverbs)},
       {"plugin", {{"loads", !report.plugin.empty()}, {"path", or_null(report.plugin)}}},
       {"devices", devices},
       {"settings_file", {{"path", report.settings_file}, {"exists", report.settings_file_exists}}},
       {"settings", json_of(report.settings)},
       {"problems", json_of(report.problems)}},
      kIndented);
}

void print_json(const ProcessReport& report) {
  Json devices = Json::array();
  for (const auto& [device, file, settings] : report.devices) {
    devices.push_back(
        {{"name", device}, {"settings_file", {{"path", file}}}, {"settings", json_of(settings)}});
  }
  emit({{"version", VERBSHIM_VERSION},
        {"pid", report.pid},
        {"program", or_null(report.program)},
        {"devices", devices},
        {"problems", json_of(report.problems)}},
       kIndented);
}

void print_json(const FileReport& report) {
  emit({{"version", VERBSHIM_VERSION},
        {"settings_file", {{"path", report.path}, {"exists", report.exists}}},
        {"problems", json_of(report.problems)}},
       kIndented);
}

}  // namespace verbshim::tools
