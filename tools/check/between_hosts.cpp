#include "tools/check/check.h"

namespace verbshim::tools {
namespace {

// Returns false if it stopped at a failure that every later test would meet too.
bool run_all_tests(Session& session) {
  if (!session.run_basic_tests()) return false;
  // On iWARP the basic tests took the RDMA CM. On InfiniBand the pool takes it by another way.
  if (session.here().address_kind == "RoCE v2") session.run("rdma_cm", nullptr, test_rdma_cm);
  for (const Feature& feature : kFeatures) {
    const Trial& trial = session.run(feature.key, &feature, feature.test);
    if (std::ranges::count(trial.ends, Verdict::no_locked_memory, &Outcome::verdict) != 0)
      return false;
  }
  return true;
}

}  // namespace

ExitCode check_between_hosts(const CheckRequest& request, Format format) {
  HostsReport report;
  report.findings = meet(request.meeting, Purpose::check, request.choice,
                         [&](Session& session) { report.is_complete = run_all_tests(session); });
  print(report, format);
  return report.findings.code;
}

}  // namespace verbshim::tools
