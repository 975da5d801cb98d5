#include "tools/hosts/json.h"
#include "tools/check/check.h"

namespace verbshim::tools {

void print_json(const CheckReport& report) {
  Json devices = Json::array();
  for (const DeviceCheck& check : report.devices) {
    Json device = json_of(check.device);
    device["address"] = or_null(check.address);
    for (const auto& [name, passed, detail, log] : check.tests) {
      device["tests"][name] = {{"passed", passed}, {"detail", detail}, {"log", log}};
    }
    devices.push_back(device);
  }
  emit({{"version", VERBSHIM_VERSION},
        {"system", report.system},
        {"locked_memory_limit", report.locked_memory_limit},
        {"libibverbs", json_of(report.libibverbs)},
        {"plugin", {{"path", report.plugin}}},
        {"devices", devices},
        {"problems", json_of(report.problems)}},
       kIndented);
}

void print_json(const HostsReport& report) {
  Json json = json_of(report.findings);
  json["complete"] = report.is_complete;
  emit(json, kIndented);
}

}  // namespace verbshim::tools
