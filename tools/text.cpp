#include <algorithm>
#include <cstdio>

#include "tools/reports.h"

namespace verbshim::tools {
namespace {

using Row = std::vector<std::string>;

// Names and messages come from other people. They must not forge a line or drive the terminal.
std::string harmless(std::string text) {
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    const bool is_c1 = byte == 0xc2 && (static_cast<unsigned char>(text[i + 1]) & 0xe0U) == 0x80;
    if (is_c1) text[i + 1] = '?';
    if (is_c1 || byte < ' ' || byte == 0x7f) text[i] = '?';
  }
  return text;
}

void print_line(const std::string& text = "") { puts(harmless(text).c_str()); }

// Columns from `first_number` on are aligned to the right.
void print_table(const std::vector<Row>& rows, const char* indent, size_t first_number = SIZE_MAX) {
  std::vector<size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const Row& row : rows) {
    std::string line = indent;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - row[i].size(), ' ');
      line.append(i >= first_number ? padding + row[i] : row[i] + padding).append("  ");
    }
    print_line(line.substr(0, line.find_last_not_of(' ') + 1));
  }
}

void print_heading(const std::string& text) {
  print_line();
  print_line(text);
}

void print_problems(const std::vector<Advice>& problems) {
  if (!problems.empty()) print_heading("Problems");
  for (const auto& [problem, remedy] : problems) {
    print_line("  - " + problem);
    if (!remedy.empty()) print_line("    " + remedy);
  }
}

std::string describe(const Libibverbs& libibverbs) {
  return libibverbs.path + ", private ABI " + std::to_string(libibverbs.private_abi);
}

std::string describe(const Device& device) {
  return device.name + ": " + device.transport + ", " + device.hardware;
}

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

void print_text(const CheckReport& report) {
  print_table({{"verbshim", VERBSHIM_VERSION},
               {"system", report.system},
               {"locked memory", report.locked_memory_limit},
               {"libibverbs", describe(report.libibverbs)},
               {"plugin", report.plugin}},
              "");
  for (const DeviceCheck& check : report.devices) {
    print_heading(describe(check.device));
    if (!check.address.empty()) print_line("  " + check.address);
    size_t width = 0;
    for (const TestResult& test : check.tests) width = std::max(width, test.name.size());
    for (const TestResult& test : check.tests) {
      std::string name = test.name;
      name.resize(width, ' ');
      print_line("  " + name + (test.passed ? "  passed  " : "  FAILED  ") + test.detail);
      for (const std::string& line : test.log) print_line("    | " + line);
    }
  }
  print_problems(report.problems);
}

void print_text(const StatsReport& report) {
  std::vector<Row> rows{{"pid", "program", "device"}};
  const size_t first_number = rows[0].size();
  for (const auto& field : kCounterFields) rows[0].emplace_back(field.heading);
  for (const ProcessCounters& process : report.processes) {
    for (const auto& [device, values] : process.devices) {
      rows.push_back({std::to_string(process.pid), process.program, device});
      for (const uint64_t value : values) rows.back().push_back(std::to_string(value));
    }
  }
  if (rows.size() > 1) print_table(rows, "", first_number);
  for (const auto& [problem, remedy] : report.problems) {
    print_line(problem);
    if (!remedy.empty()) print_line(remedy);
  }
}

void print_error(const std::string& message) {
  fprintf(stderr, "verbshim: %s\n", harmless(message).c_str());
}

}  // namespace verbshim::tools
