// Measures several links side by side between two processes, and prints CSV.
#include <getopt.h>

#include <algorithm>
#include <cstdio>
#include <numeric>
#include <random>
#include <stdexcept>

#include "tests/bench/scale.h"

namespace verbshim::bench {
namespace {

constexpr const char* kUsage = R"(usage: bench_traffic OPTION...
The ends use $TEST_DEVICE and $TEST_PEER_DEVICE. Prints lines of work,number,link,value.
  --link NAME       rc, ud, native, staged, lent, rd, standby, xrc, rxm, rxd or ucx; may be repeated
  --capacity BYTES  of each buffer (4096)
  --window N        messages in flight (128)
  --receives N      posted to each receive queue (256)
  --connections N   (1)
  --rounds N        at least; each gives every link one slice of every work, in shuffled order (5)
  --total MS        go on with more rounds until so long after the first
  --slice MS        (40)
  --free-cpus MASK  with --crowd, repeats each rate with the kernel's work queues on these CPUs
Work, which may be repeated:
  --latency BYTES   microseconds one way: the slice's median
  --delay BYTES     the same, but its mean
  --rate BYTES      messages per second, with the connections taking turns
  --hot BYTES       the same, with 7 in 8 on one connection, which changes every 256 messages
  --peers N         pinned bytes and kernel queue pairs of the near end once it has exchanged a
                    message with N peers; for one link, and with no other work
  --crowd N         the same, and with N peers that exchange 64-byte messages with the near end:
                    the first round trip in microseconds, and messages per second both ways and
                    in an incast
)";

Plan parse(int argc, char** argv) {
  Plan plan;
  const std::array<std::pair<const char*, uint32_t*>, 15> names{{{"link", nullptr},
                                                                 {"capacity", &plan.capacity},
                                                                 {"window", &plan.window},
                                                                 {"receives", &plan.receives},
                                                                 {"connections", &plan.connections},
                                                                 {"rounds", &plan.rounds},
                                                                 {"total", &plan.total},
                                                                 {"slice", &plan.slice},
                                                                 {"free-cpus", &plan.free_cpus},
                                                                 {"latency", nullptr},
                                                                 {"delay", nullptr},
                                                                 {"rate", nullptr},
                                                                 {"hot", nullptr},
                                                                 {"peers", nullptr},
                                                                 {"crowd", nullptr}}};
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

}  // namespace
}  // namespace verbshim::bench

int main(int argc, char** argv) try {
  using namespace verbshim::bench;
  const Plan plan = parse(argc, argv);
  const std::string& kind = plan.works.front().kind;
  const auto measure = kind == "peers" ? weigh : kind == "crowd" ? crowd : race;
  return End::run_both([&](End& end) { measure(end, plan); }) ? 0 : 1;
} catch (const std::logic_error&) {
  std::fputs(verbshim::bench::kUsage, stderr);
  return 2;
} catch (const std::exception& error) {
  std::fprintf(stderr, "bench_traffic: %s\n", error.what());
  return 1;
}
