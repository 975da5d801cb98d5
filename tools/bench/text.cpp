#include <cmath>

#include "tools/bench/bench.h"
#include "tools/output/text.h"

namespace verbshim::tools {
namespace {

std::string with_decimals(double value, int decimals) {
  std::array<char, 64> text{};
  snprintf(text.data(), text.size(), "%.*f", decimals, value);
  return text.data();
}

std::string cell_of(const Figure& figure) {
  const int decimals =
      std::clamp(2 - static_cast<int>(std::floor(std::log10(figure.median))), 0, 3);
  return with_decimals(figure.median, decimals) + " (" + with_decimals(figure.lowest, decimals) +
         "-" + with_decimals(figure.highest, decimals) + ")";
}

// A Markdown table that also reads well as it is.
void print_figures(const std::vector<BenchRow>& figures) {
  std::vector<Row> rows{{"Queue"}, {"---"}};
  for (const Measure& measure : kMeasures) {
    rows[0].insert(rows[0].end(), {measure.heading, "ratio"});
    rows[1].insert(rows[1].end(), 2, "---");
  }
  for (const BenchRow& each : figures) {
    Row& row = rows.emplace_back(1, each.name);
    for (size_t i = 0; i < kMeasures.size(); ++i) {
      row.push_back(cell_of(each.figures[i]));
      row.push_back(with_decimals(each.figures[i].median / figures[0].figures[i].median, 2));
    }
  }
  for (Row& row : rows) {
    for (std::string& cell : row) cell.insert(0, "| ");
    row.emplace_back("|");
  }
  print_table(rows, "");
}

}  // namespace

void print_text(const BenchReport& report) {
  const Findings& findings = report.findings;
  if (report.is_between_hosts) {
    print_hosts(findings);
  } else if (findings.hosts[0]) {
    print_host(*findings.hosts[0]);
  }
  if (!report.rows.empty()) {
    print_heading(std::string(report.is_between_hosts ? "Between two hosts"
                                                      : "Between two processes on one port") +
                  ". Median (lowest-highest) of " + std::to_string(report.rounds) + " x " +
                  std::to_string(report.milliseconds) + " ms, and its ratio to bare RC.");
    print_line();
    print_figures(report.rows);
  }
  if (!findings.trials.empty()) print_heading("Not measured");
  print_trials(findings.trials);
  print_problems(findings.problems);
}

}  // namespace verbshim::tools
