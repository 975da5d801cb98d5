#include "common/settings/resolve.h"

#include <fnmatch.h>
#include <sys/auxv.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstdlib>

#include "common/settings/restrictions.h"
#include "common/settings/values.h"

namespace verbshim::settings {
namespace {

// True in setuid and setgid programs and those with file capabilities.
bool distrusts_caller() { return getauxval(AT_SECURE) != 0; }

void report_unknown_variable(const std::string& name, const std::string& value,
                             Findings& findings) {
  // Scripts keep plain addresses in variables of their own, so only a subnet is telling here.
  if (looks_like_a_restriction(value.find('/') != std::string::npos || lower_case(value) == "any"
                                   ? name + "=" + value
                                   : name)) {
    return findings.close_pool(std::nullopt, name, "unknown variable; use VERBSHIM_POOL_ALLOW");
  }
  std::string choices = kFileVariable;
  for (const Setting& setting : catalog()) choices.append(", ").append(variable_of(setting));
  findings.report(name, "unknown variable, ignored; the known ones are " + choices, LogLevel::warn);
}

void read_environment(Findings& findings) {
  if (distrusts_caller() || environ == nullptr) return;
  constexpr std::string_view kPrefix = "VERBSHIM_";
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const size_t equals = text.find('=');
    if (equals == std::string_view::npos ||
        lower_case(text.substr(0, kPrefix.size())) != "verbshim_") {
      continue;
    }
    const std::string name(text.substr(0, equals));
    const std::string value(text.substr(equals + 1));
    if (name == kFileVariable || value.empty()) continue;
    const Setting* setting = find_setting(name.substr(kPrefix.size()));
    if (setting != nullptr && name.starts_with(kPrefix)) {
      findings.add({setting, value, Scope{}, name});
    } else if (name.starts_with(kPrefix) || names_pool_allow(name)) {
      report_unknown_variable(name, value, findings);
    }
  }
}

bool matches(const std::string& pattern, const std::string& name) {
  return pattern.empty() || (!name.empty() && fnmatch(pattern.c_str(), name.c_str(), 0) == 0);
}

int strength(const Assignment& assignment, bool is_from_file) {
  const Scope& scope = assignment.scope;
  return (is_from_file ? 0 : 8) + (assignment.outranks_sections ? 4 : 0) +
         (scope.program.empty() ? 0 : 2) + (scope.device.empty() ? 0 : 1);
}

// Setting these three to off is how the plugin is switched off as a whole.
void follow_the_main_switches(Resolved& resolved) {
  Values& values = resolved.values;
  if (values.srq != Emulation::off || values.xrc != Emulation::off || values.rd != RdMode::off) {
    return;
  }
  for (const char* key : {"cq_ex", "qp_ex", "cq_resize", "inline_data", "query_qp"}) {
    const Setting& setting = *find_setting(key);
    std::string& origin = resolved.origins[&setting - catalog().data()];
    if (origin != kDefaultOrigin) continue;
    assign(setting, "off", values);
    origin = "srq, xrc and rd are off";
  }
}

}  // namespace

Resolved resolve(const std::string& program, const std::string& device) {
  const char* chosen = secure_getenv(kFileVariable);
  const bool was_chosen = chosen != nullptr && *chosen != '\0';
  Resolved resolved;
  resolved.file = was_chosen ? chosen : kSystemFile;
  resolved.origins.assign(catalog().size(), kDefaultOrigin);

  Findings findings;
  read_settings_file(resolved.file, was_chosen, findings);
  const size_t from_file = findings.assignments.size();
  read_environment(findings);

  std::vector<int> strongest(catalog().size(), 0);
  for (size_t i = 0; i < findings.assignments.size(); ++i) {
    const auto& [setting, value, scope, origin, outranks_sections] = findings.assignments[i];
    const size_t index = setting - catalog().data();
    const int claim = strength(findings.assignments[i], i < from_file);
    if (claim < strongest[index]) continue;
    if (!matches(scope.program, program) || !matches(scope.device, device)) continue;
    strongest[index] = claim;
    assign(*setting, value, resolved.values);
    resolved.origins[index] = origin;
  }
  follow_the_main_switches(resolved);
  resolved.problems = std::move(findings.problems);
  return resolved;
}

std::string program_name() {
  if (!distrusts_caller()) return program_invocation_short_name;
  // The caller chooses argv[0], and with it would choose a privileged program's section.
  std::string path(PATH_MAX, '\0');
  const ssize_t length = readlink("/proc/self/exe", path.data(), path.size());
  path.resize(length > 0 ? length : 0);
  return path.substr(path.rfind('/') + 1);
}

}  // namespace verbshim::settings
