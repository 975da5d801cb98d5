#include "tools/output/text.h"

#include <algorithm>

#include "tools/stats/stats.h"

namespace verbshim::tools {

void print_text(const StatsReport& report) {
  std::vector<Row> rows{{"pid", "program", "device"}};
  std::vector<Row> path_rows{{"pid", "device", "peer", "through", "to"}};
  const size_t first_number = rows[0].size();
  for (const auto& field : kCounterFields) rows[0].emplace_back(field.heading);
  for (const ProcessCounters& process : report.processes) {
    for (const auto& [device, values, paths] : process.devices) {
      rows.push_back({std::to_string(process.pid), process.program, device});
      for (const auto& value : values) rows.back().push_back(value ? std::to_string(*value) : "-");
      for (const PeerPath& path : paths) {
        path_rows.push_back({std::to_string(process.pid), device, address_text(path.peer),
                             path.device, address_text(path.remote)});
      }
    }
  }
  if (rows.size() > 1) print_table(rows, "", first_number);
  if (path_rows.size() > 1) {
    print_heading("Paths");
    print_table(path_rows, "  ");
  }
  if (std::ranges::any_of(report.processes, &ProcessCounters::has_older_plugin)) {
    print_line("A process that shows \"-\" runs an older plugin, which lacks that counter.");
  }
  for (const auto& [problem, remedy] : report.problems) {
    print_line(problem);
    if (!remedy.empty()) print_line(remedy);
  }
}

}  // namespace verbshim::tools
