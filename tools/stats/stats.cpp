#include "tools/stats/stats.h"

#include <arpa/inet.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstring>
#include <thread>

namespace verbshim::tools {
namespace {

using Access = ProcessCounters::Access;
using Seconds = std::chrono::duration<double>;

constexpr const char* kWhenCountersAppear =
    "A program has counters from its first emulated SRQ, XRC or RD queue on. verbshim status shows "
    "what is emulated.";

Advice explain_absence(const ProcessCounters& process) {
  const std::string pid = std::to_string(process.pid);
  if (process.access == Access::no_process) return {"There is no process " + pid + ".", ""};
  if (process.access == Access::denied) {
    return {"Process " + pid + " is closed to this user.", "Ask as its user, or as root."};
  }
  return {"Process " + pid + " has no counters.", kWhenCountersAppear};
}

void include(const ProcessCounters& process, StatsReport& report) {
  const std::string name = "Process " + std::to_string(process.pid);
  if (!process.devices.empty()) report.processes.push_back(process);
  if (process.has_foreign_file) {
    ++report.unreadable_processes;
    report.problems.push_back({name + " has counters that this version cannot read.",
                               "Use the verbshim command that came with its plugin."});
  }
  if (process.unlisted != 0) {
    report.problems.push_back({name + " has more queues than fit in its counters; " +
                                   std::to_string(process.unlisted) + " are left out.",
                               ""});
  }
  if (process.unlisted_paths != 0) {
    report.problems.push_back({name + " has more paths than fit in its counters; " +
                                   std::to_string(process.unlisted_paths) + " are left out.",
                               ""});
  }
}

// Returns how the one process that was asked for can be reached.
Access sample(int pid, StatsReport& report) {
  report.seconds_since_epoch = Seconds(std::chrono::system_clock::now().time_since_epoch()).count();
  if (pid != 0) {
    const ProcessCounters process = read_counters(pid);
    include(process, report);
    if (report.processes.empty() && report.problems.empty()) {
      report.problems.push_back(explain_absence(process));
    }
    return process.access;
  }
  for (const int each : list_processes()) include(read_counters(each), report);
  if (report.processes.empty() && report.problems.empty()) {
    report.problems.push_back(
        {geteuid() == 0 ? "No program has counters." : "No program of this user has counters.",
         kWhenCountersAppear});
  }
  return Access::granted;
}

}  // namespace

std::string address_text(const std::array<uint8_t, 16>& gid) {
  in6_addr address{};
  memcpy(&address, gid.data(), gid.size());
  const bool is_ipv4 = IN6_IS_ADDR_V4MAPPED(&address);
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(is_ipv4 ? AF_INET : AF_INET6, &gid[is_ipv4 ? gid.size() - sizeof(in_addr) : 0],
            text.data(), text.size());
  return text.data();
}

ExitCode stats(const StatsRequest& request, Format format) {
  bool found = false;
  for (int round = 1;; ++round) {
    StatsReport report;
    const Access access = sample(request.pid, report);
    if (found && report.processes.empty() && request.pid != 0) return kSuccess;  // It has ended.
    found |= !report.processes.empty();
    if (round > 1 && format == Format::text) putchar('\n');
    request.prometheus ? print_prometheus(report) : print(report, format);
    if (fflush(stdout) != 0 || access == Access::denied) return kFaultFound;
    if (!request.watch || round == request.count || access == Access::no_process) {
      return found || request.pid == 0 ? kSuccess : kNothingThere;
    }
    std::this_thread::sleep_for(Seconds(request.interval_seconds));
  }
}

}  // namespace verbshim::tools
