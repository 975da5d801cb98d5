#include "tools/bench/bench.h"

#include <sstream>

namespace verbshim::tools {
namespace {

constexpr uint32_t kLargeBytes = 64 << 10;

using Milliseconds = std::chrono::milliseconds;

template <bool kSharesReceives>
double load_rc(TestBed& bed, const Load& load, Milliseconds duration) {
  RcConnections connections(bed, {.depth = load.queue_depth()});
  if (kSharesReceives) connections.share_receives();
  return run_load(bed, connections.bench(), connections.connect(), load, duration);
}

double load_xrc(TestBed& bed, const Load& load, Milliseconds duration) {
  XrcConnection connection(bed, {.depth = load.queue_depth()});
  return run_load(bed, connection.bench(), connection.add_srq(), load, duration);
}

double load_rd(TestBed& bed, const Load& load, Milliseconds duration) {
  DatagramEndpoints endpoints(bed, {.depth = load.queue_depth()});
  ibv_qp* qp = endpoints.add();
  return run_load(bed, endpoints.bench(), endpoints.path(qp, qp), load, duration);
}

struct Contender {
  const char* key;
  const char* name;
  bool is_emulated;  // Then the key is a feature's.
  double (*run)(TestBed& bed, const Load& load, Milliseconds duration);
  std::array<std::vector<double>, 3> samples{};
  bool has_failed = false;
};

uint32_t clients_choice(Session& session, uint32_t own_choice, uint32_t most) {
  const uint32_t others = session.exchange(own_choice);
  if (others < 1 || others > most) throw not_understood();
  return session.is_server ? others : own_choice;
}

// The client's outcome holds the rates, and that is how the server learns them.
void run_round(Session& session, Contender& contender, Milliseconds duration) {
  const Feature* feature = contender.is_emulated ? &feature_named(contender.key) : nullptr;
  const Trial& trial = session.run(contender.key, feature, [&](TestBed& bed) {
    std::string rates;
    for (const Measure& measure : kMeasures) {
      rates += std::to_string(contender.run(bed, measure.load, duration)) + " ";
    }
    return rates;
  });
  contender.has_failed = !trial.passed();
  if (contender.has_failed) return;
  std::istringstream rates(trial.ends[0].detail);
  for (size_t i = 0; i < kMeasures.size(); ++i) {
    double rate = 0;
    if (!(rates >> rate) || rate < 1e-3 || rate > 1e12) throw not_understood();
    contender.samples[i].push_back(kMeasures[i].from_rate(rate));
  }
}

Figure figure_of(std::vector<double> samples) {
  std::ranges::sort(samples);
  const size_t count = samples.size();
  return {(samples[(count - 1) / 2] + samples[count / 2]) / 2, samples.front(), samples.back()};
}

// The contenders take turns, so that a change in the machine's speed meets them all.
void compare(Session& session, BenchReport& report) {
  std::vector<Contender> contenders{{"bare_rc", "RC, bare device", false, load_rc<false>},
                                    {"bare_srq", "SRQ, bare device", false, load_rc<true>},
                                    {"srq", "SRQ, emulated", true, load_rc<true>},
                                    {"xrc", "XRC, emulated", true, load_xrc},
                                    {"rd", "RD, emulated", true, load_rd}};
  if (!session.here().has_srq || !session.there().has_srq) contenders.erase(contenders.begin() + 1);
  for (uint32_t round = 0; round < report.rounds; ++round) {
    for (Contender& contender : contenders) {
      if (!contender.has_failed) run_round(session, contender, Milliseconds(report.milliseconds));
      if (contenders[0].has_failed) return;
    }
  }
  for (const Contender& contender : contenders) {
    if (contender.has_failed) continue;
    BenchRow& row = report.rows.emplace_back(BenchRow{contender.key, contender.name, {}});
    std::ranges::transform(contender.samples, row.figures.begin(), figure_of);
  }
}

}  // namespace

// A message goes there and one comes back in each ping-pong.
const std::array<Measure, 3> kMeasures{{
    {"latency_us", "64 B latency, us", {64, 1, 1}, [](double rate) { return 1e6 / rate / 2; }},
    {"thousand_messages_per_s",
     "64 B rate, 1000/s",
     {64, 32, 2},
     [](double rate) { return rate / 1e3; }},
    {"megabytes_per_s",
     "64 KiB bandwidth, MB/s",
     {kLargeBytes, 4, 2},
     [](double rate) { return rate * kLargeBytes / 1e6; }},
}};

ExitCode benchmark(const BenchRequest& request, Format format) {
  BenchReport report;
  report.is_between_hosts = request.meeting.is_between_hosts();
  report.findings = meet(request.meeting, Purpose::bench, request.choice, [&](Session& session) {
    report.rounds = clients_choice(session, request.rounds, BenchRequest::kMaxRounds);
    report.milliseconds =
        clients_choice(session, request.milliseconds, BenchRequest::kMaxMilliseconds);
    if (session.run_basic_tests()) compare(session, report);
  });
  std::erase_if(report.findings.trials, [](const Trial& trial) { return trial.passed(); });
  print(report, format);
  return report.findings.code;
}

}  // namespace verbshim::tools
