#include <cstdio>
#include <nlohmann/json.hpp>

#include "tools/reports.h"

namespace verbshim::tools {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kIndented = 2;
constexpr int kOneLine = -1;

void emit(const Json& json, int indent) {
  puts(json.dump(indent, ' ', true, Json::error_handler_t::replace).c_str());
}

Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json describe(const Libibverbs& libibverbs) {
  return {{"path", libibverbs.path}, {"private_abi", libibverbs.private_abi}};
}

Json describe(const Device& device) {
  return {{"name", device.name}, {"transport", device.transport}, {"hardware", device.hardware}};
}

Json describe(const std::vector<Advice>& problems) {
  Json json = Json::array();
  for (const auto& [problem, remedy] : problems) {
    json.push_back({{"problem", problem}, {"remedy", or_null(remedy)}});
  }
  return json;
}

Json describe(const std::vector<SettingState>& settings) {
  Json json;
  for (const auto& [key, value, origin] : settings)
    json[key] = {{"value", value}, {"origin", origin}};
  return json;
}

}  // namespace

void print_json(const StatusReport& report) {
  Json devices = Json::array();
  for (const DeviceStatus& status : report.devices) {
    Json device = describe(status.device);
    for (const auto& [feature, state, reason] : status.features) {
      device[feature] = {{"state", state}, {"reason", or_null(reason)}};
    }
    device["settings"] = describe(status.settings);
    devices.push_back(device);
  }
  emit(
      {{"version", VERBSHIM_VERSION},
       {"libibverbs", describe(report.libibverbs)},
       {"plugin", {{"loads", !report.plugin.empty()}, {"path", or_null(report.plugin)}}},
       {"devices", devices},
       {"settings_file", {{"path", report.settings_file}, {"exists", report.settings_file_exists}}},
       {"settings", describe(report.settings)},
       {"problems", describe(report.problems)}},
      kIndented);
}

void print_json(const CheckReport& report) {
  Json devices = Json::array();
  for (const DeviceCheck& check : report.devices) {
    Json device = describe(check.device);
    device["address"] = or_null(check.address);
    for (const auto& [name, passed, detail, log] : check.tests) {
      device["tests"][name] = {{"passed", passed}, {"detail", detail}, {"log", log}};
    }
    devices.push_back(device);
  }
  emit({{"version", VERBSHIM_VERSION},
        {"system", report.system},
        {"locked_memory_limit", report.locked_memory_limit},
        {"libibverbs", describe(report.libibverbs)},
        {"plugin", {{"path", report.plugin}}},
        {"devices", devices},
        {"problems", describe(report.problems)}},
       kIndented);
}

void print_json(const StatsReport& report) {
  Json processes = Json::array();
  for (const ProcessCounters& process : report.processes) {
    Json devices = Json::array();
    for (const auto& [name, values] : process.devices) {
      Json device = {{"name", name}};
      for (size_t i = 0; i < values.size(); ++i) device[kCounterFields[i].name] = values[i];
      devices.push_back(device);
    }
    processes.push_back({{"pid", process.pid}, {"program", process.program}, {"devices", devices}});
  }
  emit({{"time", report.seconds_since_epoch},
        {"processes", processes},
        {"problems", describe(report.problems)}},
       kOneLine);
}

}  // namespace verbshim::tools
