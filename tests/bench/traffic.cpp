// Measures several links side by side between two processes, and prints CSV.
#include <getopt.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <numeric>
#include <random>
#include <stdexcept>

#include "tests/bench/end.h"

namespace verbshim::bench {
namespace {

constexpr const char* kUsage = R"(usage: bench_traffic OPTION...
The ends use $TEST_DEVICE and $TEST_PEER_DEVICE. Prints lines of work,number,link,value.
  --link NAME       rc, ud, native, staged, lent, rd, xrc, rxm, rxd or ucx; may be repeated
  --capacity BYTES  of each buffer (4096)
  --window N        messages in flight (128)
  --receives N      posted to each receive queue (256)
  --connections N   (1)
  --rounds N        at least; each gives every link one slice of every work, in shuffled order (5)
  --total MS        go on with more rounds until so long after the first
  --slice MS        (40)
Work, which may be repeated:
  --latency BYTES   microseconds one way: the slice's median
  --delay BYTES     the same, but its mean
  --rate BYTES      messages per second, with the connections taking turns
  --hot BYTES       the same, with 7 in 8 on one connection, which changes every 256 messages
  --peers N         pinned bytes and kernel queue pairs of the near end once it has exchanged a
                    message with N peers; for one link, and with no other work
)";

struct Work {
  std::string kind;
  uint32_t number;
};

struct Plan {
  std::vector<std::string> links;
  std::vector<Work> works;
  uint32_t capacity = 4096;
  uint32_t window = 128;
  uint32_t receives = 256;
  uint32_t connections = 1;
  uint32_t rounds = 5;
  uint32_t total = 0;
  uint32_t slice = 40;

  [[nodiscard]] LinkShape shape(Site site) const { return {site, capacity, window, receives}; }
};

Plan parse(int argc, char** argv) {
  Plan plan;
  const std::array<std::pair<const char*, uint32_t*>, 13> names{{{"link", nullptr},
                                                                 {"capacity", &plan.capacity},
                                                                 {"window", &plan.window},
                                                                 {"receives", &plan.receives},
                                                                 {"connections", &plan.connections},
                                                                 {"rounds", &plan.rounds},
                                                                 {"total", &plan.total},
                                                                 {"slice", &plan.slice},
                                                                 {"latency", nullptr},
                                                                 {"delay", nullptr},
                                                                 {"rate", nullptr},
                                                                 {"hot", nullptr},
                                                                 {"peers", nullptr}}};
  std::array<option, names.size() + 1> options{};
  for (size_t i = 0; i < names.size(); ++i) options[i] = {names[i].first, required_argument, {}, 0};
  for (int index = 0, result;
       (result = getopt_long(argc, argv, "", options.data(), &index)) != -1;) {
    if (result != 0) throw std::invalid_argument("option");
    if (index == 0) {
      plan.links.emplace_back(optarg);
      continue;
    }
    const int number = std::stoi(optarg);
    if (number < 1) throw std::invalid_argument("number");
    if (const auto& [name, field] = names.at(index); field != nullptr) {
      *field = number;
    } else {
      plan.works.push_back({name, static_cast<uint32_t>(number)});
    }
  }
  if (optind != argc || plan.links.empty() || plan.works.empty())
    throw std::invalid_argument("work");
  return plan;
}

void print(const std::string& work, uint32_t number, const std::string& link, double value) {
  std::printf("%s,%u,%s,%.9g\n", work.c_str(), number, link.c_str(), value);
  std::fflush(stdout);
}

// A link, and how far each pattern of traffic has come on it.
struct Entrant {
  std::string name;
  std::unique_ptr<Link> link;
  uint64_t pings = 0;
  uint64_t turns = 0;
  uint64_t hot_turns = 0;
};

unsigned hot_connection(uint64_t turn, unsigned connections) {
  constexpr uint64_t kStay = 256;
  constexpr uint64_t kOneColdIn = 8;
  constexpr uint64_t kStride = 101;
  return (turn % kOneColdIn == 0 ? turn / kOneColdIn : turn / kStay * kStride) % connections;
}

double run_slice(End& end, Entrant& entrant, const Plan& plan, const Work& work, bool warm_up) {
  Link& link = *entrant.link;
  link.expect(work.number, warm_up);
  End::Slice slice{plan.slice / 1e3, warm_up ? plan.connections : 1, {}};
  if (work.kind == "hot") {
    slice.route = [&] { return hot_connection(entrant.hot_turns++, plan.connections); };
    return end.stream(link, slice);
  }
  if (work.kind == "rate") {
    slice.route = [&] { return entrant.turns++ % plan.connections; };
    return end.stream(link, slice);
  }
  slice.route = [&] { return entrant.pings++ % plan.connections; };
  std::vector<double> trips = end.ping_pong(link, slice);
  if (trips.empty()) return 0;
  std::ranges::sort(trips);
  const double trip = work.kind == "latency" ? trips[trips.size() / 2]
                                             : std::reduce(trips.begin(), trips.end()) /
                                                   static_cast<double>(trips.size());
  return trip / 2 * 1e6;
}

// A link that fails is dropped, and the others go on.
void race(End& end, const Plan& plan) {
  std::vector<Entrant> entrants;
  for (const std::string& name : plan.links) {
    Entrant entrant{name, nullptr};
    const bool ready = end.attempt(name, [&] {
      entrant.link = make_link(name, plan.shape(end.site()));
      end.connect(*entrant.link, 0, plan.connections);
    });
    if (ready) entrants.push_back(std::move(entrant));
  }
  std::minstd_rand same_at_both_ends;
  uint32_t round = 0;
  for (double stop = 0;
       end.agree(!entrants.empty() && (round <= plan.rounds || monotonic_seconds() < stop));
       ++round) {
    if (round == 1) stop = monotonic_seconds() + plan.total / 1e3;
    for (const Work& work : plan.works) {
      std::ranges::shuffle(entrants, same_at_both_ends);
      for (Entrant& entrant : entrants) {
        double value = 0;
        if (!end.attempt(entrant.name,
                         [&] { value = run_slice(end, entrant, plan, work, round == 0); })) {
          entrant.link.reset();
        } else if (round != 0 && end.is_near()) {
          print(work.kind, work.number, entrant.name, value);
        }
      }
      std::erase_if(entrants, [](const Entrant& entrant) { return !entrant.link; });
    }
  }
  if (end.is_near() && round != 0) print("rounds", 0, "", round - 1);
}

double pinned_bytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmPin:") {
  }
  double kib = 0;
  if (!(status >> kib)) throw std::runtime_error("/proc/self/status has no VmPin");
  return kib * 1024;
}

// The kernel names the thread that made a queue pair, which for the pool is the plugin's own.
double kernel_queue_pairs() {
  FILE* listing = check(popen("rdma resource show qp", "r"), "popen");
  double count = 0;
  std::string previous;
  for (std::array<char, 64> word{}; std::fscanf(listing, "%63s", word.data()) == 1;) {
    const std::string thread = std::string("/proc/self/task/") + word.data();
    if (previous == "pid" && access(thread.c_str(), F_OK) == 0) ++count;
    previous = word.data();
  }
  if (pclose(listing) != 0) throw std::runtime_error("rdma resource show failed");
  if (count == 0) throw std::runtime_error("the kernel lists no queue pair of this process");
  return count;
}

// The near end is one link. At the far end each peer is a link with a device context of its own.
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

}  // namespace
}  // namespace verbshim::bench

int main(int argc, char** argv) try {
  using namespace verbshim::bench;
  const Plan plan = parse(argc, argv);
  const auto measure = plan.works.front().kind == "peers" ? weigh : race;
  return End::run_both([&](End& end) { measure(end, plan); }) ? 0 : 1;
} catch (const std::logic_error&) {
  std::fputs(verbshim::bench::kUsage, stderr);
  return 2;
} catch (const std::exception& error) {
  std::fprintf(stderr, "bench_traffic: %s\n", error.what());
  return 1;
}
