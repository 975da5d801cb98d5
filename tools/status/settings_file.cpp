#include "common/settings/settings_file.h"

#include <unistd.h>

#include "tools/status/status.h"

namespace verbshim::tools {

ExitCode check_settings_file(const std::string& path, Format format) {
  settings::Findings findings;
  settings::read_settings_file(path, true, findings);
  FileReport report{path, access(path.c_str(), F_OK) == 0, {}};
  for (const settings::Problem& problem : findings.problems) {
    report.problems.push_back({problem.message, ""});
  }
  print(report, format);
  return report.problems.empty() ? kSuccess : kFaultFound;
}

}  // namespace verbshim::tools
