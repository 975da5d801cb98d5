#include <algorithm>

#include "tools/output/text.h"
#include "tools/status/status.h"

namespace verbshim::tools {
namespace {

Row row_of(const SettingState& setting) {
  return {setting.key + " = " + setting.value, setting.origin};
}

}  // namespace

void print_text(const StatusReport& report) {
  print_table({{"verbshim", VERBSHIM_VERSION},
               {"libibverbs", describe(report.libibverbs)},
               {"plugin", report.plugin.empty() ? "does not load" : "loads: " + report.plugin}},
              "");
  for (const DeviceStatus& status : report.devices) {
    print_heading(describe(status.device));
    std::vector<Row> features;
    std::vector<Row> own_settings;
    for (const auto& [feature, state, reason] : status.features) {
      features.push_back({feature, state, reason});
    }
    for (size_t i = 0; i < status.settings.size(); ++i) {
      if (status.settings[i] != report.settings[i])
        own_settings.push_back(row_of(status.settings[i]));
    }
    print_table(features, "  ");
    print_table(own_settings, "  ");
  }
  print_heading("Settings (" + report.settings_file +
                (report.settings_file_exists ? ")" : " does not exist)"));
  std::vector<Row> rows(report.settings.size());
  std::transform(report.settings.begin(), report.settings.end(), rows.begin(), row_of);
  print_table(rows, "  ");
  print_problems(report.problems);
}

}  // namespace verbshim::tools
