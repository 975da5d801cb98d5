#include "tests/bench/scale.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <set>
#include <sstream>
#include <stdexcept>

#include "tests/bench/peers.h"

namespace verbshim::bench {
namespace {

double pinned_bytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmPin:") {
  }
  double kib = 0;
  if (!(status >> kib)) throw std::runtime_error("/proc/self/status has no VmPin");
  return kib * 1024;
}

// The words of each line of `rdma resource show KIND`, by the word before them.
std::vector<std::map<std::string, std::string>> resources(const std::string& kind) {
  FILE* listing = check(popen(("rdma resource show " + kind).c_str(), "r"), "popen");
  std::vector<std::map<std::string, std::string>> lines;
  for (std::array<char, 512> line{}; std::fgets(line.data(), line.size(), listing) != nullptr;) {
    std::istringstream words(line.data());
    auto& fields = lines.emplace_back();
    for (std::string name, value; words >> name >> value;) fields[name] = value;
  }
  if (pclose(listing) != 0) throw std::runtime_error("rdma resource show failed");
  return lines;
}

// The threads that make the pool's queue pairs come and go, so they are known by their PDs.
double kernel_queue_pairs() {
  std::set<std::string> own;
  for (auto& pd : resources("pd")) {
    if (pd["pid"] == std::to_string(getpid())) own.insert(pd["pdn"]);
  }
  double count = 0;
  for (auto& qp : resources("qp")) count += own.contains(qp["pdn"]) ? 1 : 0;
  if (count == 0) throw std::runtime_error("the kernel lists no queue pair of this process");
  return count;
}

// The peers stand for processes of their own, so they share no limit. Their queues are short, so
// that a thousand fit.
void prepare_for_a_crowd(const End& end) {
  rlimit files{};
  check(getrlimit(RLIMIT_NOFILE, &files), "getrlimit");
  files.rlim_cur = files.rlim_max;
  check(setrlimit(RLIMIT_NOFILE, &files), "setrlimit");
  if (end.is_near()) return;
  for (const auto& [name, value] : {std::pair("VERBSHIM_POOL_SIZE", "4096"),
                                    {"FI_UNIVERSE_SIZE", "4"},
                                    {"UCX_UD_VERBS_RX_QUEUE_LEN", "128"},
                                    {"UCX_UD_VERBS_RX_QUEUE_LEN_INIT", "128"},
                                    {"UCX_UD_VERBS_RX_BUFS_GROW", "128"},
                                    {"UCX_UD_VERBS_TX_BUFS_GROW", "32"}}) {
    check(setenv(name, value, 1), "setenv");
  }
}

// Returns the mask of CPUs that they had.
uint32_t move_work_queues(uint32_t cpus) {
  const char* const path = "/sys/devices/virtual/workqueue/cpumask";
  uint32_t before = 0;
  if (!(std::ifstream(path) >> std::hex >> before) ||
      !(std::ofstream(path) << std::hex << cpus << std::endl)) {
    throw std::runtime_error("cannot move the kernel's work queues");
  }
  return before;
}

}  // namespace

void weigh(End& end, const Plan& plan) {
  const std::string& name = plan.links.front();
  const LinkShape shape =
      end.is_near() ? plan.shape(Site::near) : LinkShape{Site::far, plan.capacity, 1, 2};
  std::vector<std::unique_ptr<Link>> links;
  unsigned peers = 0;
  const auto add_peer = [&] {
    if (links.empty() || !end.is_near()) links.push_back(make_link(name, shape));
    Link& link = *links.back();
    const unsigned connection = end.is_near() ? peers : 0;
    link.expect(plan.capacity, true);
    end.connect(link, connection, 1);
    end.ping_pong(link, {0, 1, [&] { return connection; }});
  };
  for (const Work& work : plan.works) {
    const bool counted = end.attempt(name, [&] {
      for (; peers < work.number; ++peers) add_peer();
      if (!end.is_near()) return;
      print("pinned", peers, name, pinned_bytes());
      print("queue_pairs", peers, name, kernel_queue_pairs());
    });
    if (!counted) return;
  }
}

void crowd(End& end, const Plan& plan) {
  constexpr uint32_t kLength = 64;
  prepare_for_a_crowd(end);
  const std::string& name = plan.links.front();
  std::unique_ptr<Link> link;
  unsigned peers = 0;
  const auto report = [&](const std::string& what, double value) {
    if (end.is_near()) print(what, peers, name, value);
  };
  const auto add_peers = [&](unsigned count) {
    std::vector<double> trips;
    for (; peers < count; ++peers) {
      end.connect(*link, peers, 1);
      link->await(peers);
      const std::vector<double> trip = end.ping_pong(*link, {0, 1, [&] { return peers; }});
      trips.push_back(trip.empty() ? 0 : trip.front());
    }
    std::ranges::sort(trips);
    report("first", trips.at(trips.size() / 2) * 1e6);
  };
  const auto measure_rates = [&](const std::string& suffix) {
    for (uint32_t round = 0; round <= plan.rounds; ++round) {
      for (const bool both_ways : {true, false}) {
        const double rate = end.exchange(*link, peers, plan.slice / 1e3, both_ways);
        if (round != 0) report((both_ways ? "all-to-all" : "incast") + suffix, rate);
      }
    }
  };
  for (const Work& work : plan.works) {
    const bool measured = end.attempt(name, [&] {
      if (!link) {
        link = end.is_near() ? make_link(name, plan.shape(Site::near))
                             : std::make_unique<Peers>(name, plan.shape(Site::far), kLength);
        link->expect(kLength, true);
      }
      add_peers(work.number);
      measure_rates("");
      if (plan.free_cpus != 0) {
        const uint32_t before = end.is_near() ? move_work_queues(plan.free_cpus) : 0;
        measure_rates("-free");
        if (end.is_near()) move_work_queues(before);
      }
      if (!end.is_near()) return;
      report("pinned", pinned_bytes());
      report("queue_pairs", kernel_queue_pairs());
    });
    if (!measured) break;
  }
  // Closing a thousand contexts in order would take longer than measuring them.
  std::_Exit(end.agree(true) ? 0 : 1);
}

}  // namespace verbshim::bench
