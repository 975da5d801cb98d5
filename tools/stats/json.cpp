#include "tools/output/json.h"
#include "tools/stats/stats.h"

namespace verbshim::tools {

void print_json(const StatsReport& report) {
  Json processes = Json::array();
  for (const ProcessCounters& process : report.processes) {
    Json devices = Json::array();
    for (const auto& [name, values, paths] : process.devices) {
      Json device = {{"name", name}};
      for (size_t i = 0; i < values.size(); ++i) {
        device[kCounterFields[i].name] = values[i] ? Json(*values[i]) : Json();
      }
      device["paths"] = Json::array();
      for (const PeerPath& path : paths) {
        device["paths"].push_back({{"peer", address_text(path.peer)},
                                   {"device", path.device},
                                   {"remote", address_text(path.remote)}});
      }
      devices.push_back(device);
    }
    processes.push_back({{"pid", process.pid}, {"program", process.program}, {"devices", devices}});
  }
  emit({{"time", report.seconds_since_epoch},
        {"processes", processes},
        {"problems", json_of(report.problems)}},
       kOneLine);
}

}  // namespace verbshim::tools
