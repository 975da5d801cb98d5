#include <algorithm>

#include "tools/check/check.h"
#include "tools/output/text.h"

namespace verbshim::tools {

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

void print_text(const HostsReport& report) {
  print_hosts(report.findings);
  if (!report.findings.trials.empty()) print_heading("Tests, each in both directions");
  print_trials(report.findings.trials);
  if (!report.is_complete && !report.findings.trials.empty())
    print_line("  No further test was run.");
  print_problems(report.findings.problems);
}

}  // namespace verbshim::tools
