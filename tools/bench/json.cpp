#include "tools/hosts/json.h"
#include "tools/bench/bench.h"

namespace verbshim::tools {

void print_json(const BenchReport& report) {
  Json json = json_of(report.findings);
  json["between_hosts"] = report.is_between_hosts;
  json["rounds"] = report.rounds;
  json["milliseconds"] = report.milliseconds;
  json["figures"] = Json::object();
  for (const BenchRow& row : report.rows) {
    for (size_t i = 0; i < kMeasures.size(); ++i) {
      const auto& [median, lowest, highest] = row.figures[i];
      json["figures"][row.key][kMeasures[i].key] = {
          {"median", median},
          {"lowest", lowest},
          {"highest", highest},
          {"ratio", median / report.rows[0].figures[i].median}};
    }
  }
  emit(json, kIndented);
}

}  // namespace verbshim::tools
