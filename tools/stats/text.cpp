#include "tools/output/text.h"
#include "tools/stats/stats.h"

namespace verbshim::tools {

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

}  // namespace verbshim::tools
