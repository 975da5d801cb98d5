#include "tools/hosts/json.h"

#include "common/settings/values.h"

namespace verbshim::tools {

Json json_of(const std::optional<Host>& host) {
  if (!host) return nullptr;
  Json port;
  if (host->port) {
    port = {{"description", host->port_description}, {"kind", host->address_kind},
            {"address", host->port->address.text()}, {"lid", host->port->lid},
            {"mtu", mtu_bytes(host->port->mtu)},     {"has_srq", host->has_srq}};
  }
  Json standbys = Json::array();
  for (const Address& address : host->standbys) standbys.push_back(address.text());
  return {{"version", host->version},
          {"system", host->system},
          {"processor", host->processor},
          {"locked_memory_limit", host->locked_memory_limit},
          {"libibverbs", json_of(host->libibverbs)},
          {"plugin", {{"path", or_null(host->plugin)}}},
          {"device", json_of(host->device)},
          {"port", port},
          {"pool_ports", settings::format_ports(host->pool_ports)},
          {"pool_allow", settings::format_subnets(host->pool_allow)},
          {"standbys", standbys},
          {"settings", host->settings}};
}

Json json_of(const Findings& findings) {
  Json tests = Json::object();
  for (const Trial& trial : findings.trials) {
    tests[trial.name] = {
        {"passed", trial.passed()}, {"detail", summary_of(trial)}, {"log", log_of(trial)}};
  }
  return {{"version", VERBSHIM_VERSION},
          {kRoles[0], json_of(findings.hosts[0])},
          {kRoles[1], json_of(findings.hosts[1])},
          {"tests", tests},
          {"problems", json_of(findings.problems)}};
}

}  // namespace verbshim::tools
