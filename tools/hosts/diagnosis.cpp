#include "tools/hosts/diagnosis.h"

#include "common/settings/values.h"

namespace verbshim::tools {
namespace {

std::string kind_of(const Host& host) {
  if (host.address_kind != "RoCE v2" && host.address_kind != "iWARP") return host.address_kind;
  return host.address_kind + " over " + host.port->address.kind();
}

std::string ports_of(const Host& host) { return settings::format_ports(host.pool_ports); }

std::string between(const Findings& findings) {
  return "between " + findings.hosts[0]->port->address.text() + " and " +
         findings.hosts[1]->port->address.text();
}

// Whether one end met this, and the other met nothing that could have led to it.
bool ended_by(const Trial& trial, Verdict verdict) {
  const auto is_consistent = [&](const Outcome& end) {
    return end.verdict == verdict || end.verdict == Verdict::abandoned ||
           end.verdict == Verdict::no_answer;
  };
  return std::ranges::count(trial.ends, verdict, &Outcome::verdict) != 0 &&
         std::ranges::all_of(trial.ends, is_consistent);
}

void explain_locked_memory(Findings& findings) {
  for (size_t end = 0; end < kRoles.size(); ++end) {
    const auto ran_out = [&](const Trial& trial) {
      return trial.ends[end].verdict == Verdict::no_locked_memory;
    };
    if (std::ranges::none_of(findings.trials, ran_out)) continue;
    findings.problems.push_back({std::string("The ") + kRoles[end] + "'s locked-memory limit of " +
                                     findings.hosts[end]->locked_memory_limit + " is too low.",
                                 kRaiseLockedMemory});
  }
}

Advice explain_silence(const Findings& findings) {
  const Host& server = *findings.hosts[1];
  const std::string silence =
      "The hosts reach each other by TCP, but no RDMA passes " + between(findings);
  if (server.address_kind == "iWARP") {
    return {silence + ": a firewall blocks it, or they are on different networks.",
            "Open the TCP ports of pool_ports, " + ports_of(server) +
                ", in both directions, or choose other devices with -d."};
  }
  if (server.address_kind == "RoCE v2") {
    return {silence + ": a firewall blocks it, or they are on different networks.",
            "Open UDP port 4791 in both directions, also in switches and security groups, or "
            "choose other devices with -d."};
  }
  return {silence + ".", "Choose ports on the same network and partition with -d and -i."};
}

void explain_network(Findings& findings) {
  for (const Trial& trial : findings.trials) {
    const bool is_silent = ended_by(trial, Verdict::no_answer);
    const bool has_no_route = ended_by(trial, Verdict::no_route);
    if (trial.name == "reach" && has_no_route) {
      findings.problems.push_back(
          {"There is no route " + between(findings) + ".",
           "Try ping -I from one to the other, or choose other devices with -d."});
    } else if (trial.name == "reach" && is_silent) {
      findings.problems.push_back(explain_silence(findings));
    } else if (trial.name == "rc" && is_silent) {
      findings.problems.push_back(
          {"Short messages pass " + between(findings) + ", but long ones are lost.",
           "Give both interfaces, and every switch between them, the same MTU."});
    } else if (trial.name == "rdma_cm" && !trial.passed()) {
      findings.problems.push_back(
          {"Plain RC works " + between(findings) +
               ", but not through the RDMA CM, which RD and XRC need.",
           "See that both have the same MTU, that rdma_ucm is loaded, and that ip route get names "
           "each device's own interface. rping tests the same."});
    }
  }
}

void explain_plugins(Findings& findings) {
  for (size_t end = 0; end < kRoles.size(); ++end) {
    if (!findings.hosts[end]->plugin.empty()) continue;
    findings.problems.push_back({std::string("Programs on the ") + kRoles[end] +
                                     " do not load the plugin, which RD and XRC need at both ends.",
                                 "verbshim status there says why. Without installing it, start "
                                 "this command and programs with: verbshim run --"});
  }
}

// The two kinds are the same by now.
void explain_pool_address(Findings& findings) {
  const Host& host = *findings.hosts[0];
  if (host.address_kind == "RoCE v1") {
    findings.problems.push_back(
        {"RD and XRC cannot use this kind of address: RoCE v1.",
         "Choose a RoCE v2 GID with -g, and so in programs. ibv_devinfo -v lists them."});
  } else if (host.address_kind == "iWARP" && !host.port->address.is_ipv4()) {
    findings.problems.push_back(
        {"RD and XRC cannot use this kind of address: " + kind_of(host) + ".",
         "Give both interfaces an IPv4 address."});
  }
}

void explain_pool_ports(Findings& findings) {
  const std::string client = ports_of(*findings.hosts[0]);
  const std::string server = ports_of(*findings.hosts[1]);
  if (client == server) return;
  findings.problems.push_back(
      {"pool_ports differs: the client has " + client + ", and the server has " + server + ".",
       "Set the same range on every host. verbshim status shows where it is set."});
}

void explain_pool_allow(Findings& findings) {
  for (size_t end = 0; end < kRoles.size(); ++end) {
    const std::vector<Subnet>& allowed = findings.hosts[end]->pool_allow;
    const Host& other = *findings.hosts[1 - end];
    const auto require = [&](const Address& address, const char* what) {
      const auto holds_it = [&](const Subnet& subnet) { return address.is_within(subnet); };
      if (allowed.empty() || std::ranges::any_of(allowed, holds_it)) return;
      findings.problems.push_back(
          {std::string("The ") + kRoles[end] + "'s pool_allow (" +
               settings::format_subnets(allowed) + ") does not admit the " + kRoles[1 - end] +
               what + address.text() + ".",
           "Add its subnet there. verbshim status shows where it is set, and any mistake in it."});
    };
    require(other.port->address, "'s address, ");
    for (const Address& standby : other.standbys) require(standby, "'s standby, ");
  }
}

void explain_the_rest(Findings& findings) {
  const auto failed = std::ranges::find(findings.trials, false, &Trial::passed);
  if (failed == findings.trials.end()) return;
  const Host& server = *findings.hosts[1];
  const bool uses_pool = failed->name == "rd" || failed->name == "xrc";
  if (uses_pool && server.address_kind == "iWARP" && !ended_by(*failed, Verdict::no_route)) {
    findings.problems.push_back(
        {"Plain RC passes and the pool's connections do not: a firewall may block some of "
         "pool_ports.",
         "Open all of the TCP ports " + ports_of(server) + ", in both directions."});
    return;
  }
  findings.problems.push_back(
      {"The test " + failed->name + " failed, for no cause that verbshim knows.",
       "Run verbshim check on each host alone, and report all three outputs."});
}

}  // namespace

std::optional<Advice> address_mismatch(const Host& client, const Host& server) {
  if (kind_of(client) == kind_of(server)) return std::nullopt;
  return Advice{"The kinds of address differ: the client has " + kind_of(client) +
                    ", and the server has " + kind_of(server) + ".",
                "Choose the same kind at both ends with -d and -g, and so in programs. "
                "ibv_devinfo -v lists the GIDs."};
}

void diagnose(Findings& findings) {
  const size_t known = findings.problems.size();
  explain_locked_memory(findings);
  explain_network(findings);
  explain_plugins(findings);
  if (!findings.hosts[0]->plugin.empty() && !findings.hosts[1]->plugin.empty()) {
    explain_pool_address(findings);
    explain_pool_ports(findings);
    explain_pool_allow(findings);
  }
  if (findings.problems.size() == known) explain_the_rest(findings);
}

}  // namespace verbshim::tools
