#include <algorithm>

#include "tools/output/text.h"
#include "tools/status/status.h"

namespace verbshim::tools {
namespace {

Row row_of(const SettingState& setting) {
  return {setting.key + " = " + setting.value, setting.origin};
}

void print_settings(const std::vector<SettingState>& settings) {
  std::vector<Row> rows(settings.size());
  std::ranges::transform(settings, rows.begin(), row_of);
  print_table(rows, "  ");
}

std::vector<Row> summary_of(const StatusReport& report) {
  const bool has_target = !report.target.binary.empty();
  std::vector<Row> rows{{"verbshim", VERBSHIM_VERSION}};
  if (has_target) rows.push_back({"program", report.target.binary});
  if (!report.libibverbs.path.empty()) {
    rows.push_back({"libibverbs", describe(report.libibverbs)});
    if (has_target && !report.target.links_libibverbs) {
      rows.push_back({"", "It does not link libibverbs, and would find this one at run time."});
    }
  }
  if (report.plugin.empty()) {
    rows.push_back({"plugin", has_target ? "would not load" : "does not load"});
  } else {
    rows.push_back({"plugin", (has_target ? "would load: " : "loads: ") + report.plugin});
  }
  return rows;
}

}  // namespace

void print_text(const StatusReport& report) {
  print_table(summary_of(report), "");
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
  print_settings(report.settings);
  print_problems(report.problems);
}

void print_text(const ProcessReport& report) {
  print_table({{"process", std::to_string(report.pid), report.program}}, "");
  for (const DeviceSettings& opened : report.devices) {
    print_heading(opened.device + ": settings when it was opened (" + opened.file + ")");
    print_settings(opened.settings);
  }
  print_problems(report.problems);
}

void print_text(const FileReport& report) {
  print_line(report.path + ": " + (report.problems.empty() ? "no mistake found" : "has mistakes"));
  print_problems(report.problems);
}

}  // namespace verbshim::tools
