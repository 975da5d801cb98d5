#include "tools/output/text.h"
#include "tools/hosts/findings.h"

namespace verbshim::tools {
namespace {

std::vector<Row> rows_of(const Host& host) {
  std::vector<Row> rows{{"verbshim", host.version},
                        {"system", host.system},
                        {"processor", host.processor},
                        {"locked memory", host.locked_memory_limit},
                        {"libibverbs", describe(host.libibverbs)},
                        {"plugin", host.plugin.empty() ? "does not load" : host.plugin}};
  if (host.port) {
    rows.push_back({"device", describe(host.device)});
    rows.push_back(
        {"address", host.port->address.text() + ", " + host.address_kind + ", " +
                        host.port_description.substr(0, host.port_description.find(" (")) +
                        ", MTU " + std::to_string(mtu_bytes(host.port->mtu))});
  }
  for (const std::string& setting : host.settings) rows.push_back({"setting", setting});
  return rows;
}

}  // namespace

void print_host(const Host& host) { print_table(rows_of(host), ""); }

void print_hosts(const Findings& findings) {
  for (size_t end = 0; end < kRoles.size(); ++end) {
    if (!findings.hosts[end]) continue;
    if (end != 0 && findings.hosts[0]) print_line();
    print_line(kRoles[end]);
    print_table(rows_of(*findings.hosts[end]), "  ");
  }
}

void print_trials(const std::vector<Trial>& trials) {
  constexpr size_t kNameWidth = 11;
  for (const Trial& trial : trials) {
    std::string name = trial.name;
    name.resize(std::max(kNameWidth, name.size()), ' ');
    print_line("  " + name + (trial.passed() ? "  passed  " : "  FAILED  ") + summary_of(trial));
    for (const std::string& line : log_of(trial)) print_line("    | " + line);
  }
}

std::string summary_of(const Trial& trial) {
  const auto& [client, server] = trial.ends;
  if (client.detail == server.detail) return client.detail;
  std::string summary;
  for (size_t end = 0; end < kRoles.size(); ++end) {
    if (trial.ends[end].verdict == Verdict::abandoned) continue;
    summary.append(summary.empty() ? "" : "; ")
        .append(kRoles[end])
        .append(": ")
        .append(trial.ends[end].detail);
  }
  return summary;
}

Words log_of(const Trial& trial) {
  Words log;
  for (size_t end = 0; end < kRoles.size(); ++end) {
    for (const std::string& line : trial.ends[end].log) log.push_back(kRoles[end] + (": " + line));
  }
  return log;
}

}  // namespace verbshim::tools
