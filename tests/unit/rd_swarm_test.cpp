// Reliable datagrams among many hosts, with full pools and seeded faults.

#include <random>

#include "tests/unit/fixture.h"
#include "tests/unit/swarm.h"

namespace verbshim::test {
namespace {

struct Trial {
  const char* name;
  sim::Personality personality;
  uint32_t hosts;
  uint32_t endpoints_per_host;
  int pool_size;
  uint32_t longest;
  int bursts;
  int seeds;
  bool faulty;
};

void PrintTo(const Trial& trial, std::ostream* out) { *out << trial.name; }

// Now and then kills connections, and takes a link down until the next time.
class Saboteur {
 public:
  Saboteur(uint32_t seed, uint32_t hosts) : random_(seed), hosts_(hosts) {
    sim::set_faults({.seed = seed, .loss = 0.05, .delayed = 0.05});
  }
  Saboteur(const Saboteur&) = delete;
  Saboteur& operator=(const Saboteur&) = delete;
  ~Saboteur() { sim::set_link(down_, true); }

  void act() {
    if (random_() % 16 != 0) return;
    killed += sim::kill_connections(1 + static_cast<int>(random_() % 3));
    sim::set_link(down_, true);
    down_ = static_cast<int>(random_() % hosts_);
    sim::set_link(down_, random_() % 4 != 0);
  }

  int killed = 0;

 private:
  std::mt19937 random_;
  uint32_t hosts_;
  int down_ = 0;
};

class RdSwarm : public PluginTest, public testing::WithParamInterface<Trial> {
 protected:
  static void run(const Trial& trial, uint32_t hosts, uint32_t seed) {
    Swarm swarm(hosts, trial.endpoints_per_host, trial.longest);
    std::optional<Saboteur> saboteur;
    if (trial.faulty) saboteur.emplace(seed, hosts);
    std::mt19937 random(seed);
    const int bursts = scaled(trial.bursts);
    for (int burst = 0; burst < bursts; ++burst) {
      const uint32_t from = burst % swarm.size();
      const uint32_t to = random() % swarm.size();
      for (uint32_t count = 1 + random() % 4; count != 0; --count) {
        const uint32_t longest = random() % 4 == 0 ? trial.longest : 100;
        const uint32_t length = Swarm::kShortest + random() % (longest - Swarm::kShortest + 1);
        for (Deadline deadline; !swarm.try_send(from, to, length);) {
          if (!swarm.poll()) deadline.pause("room in a send queue");
          if (saboteur && random() % 16 == 0) saboteur->act();
        }
      }
      if (random() % hosts == 0) swarm.poll();
      if (saboteur) saboteur->act();
    }
    EXPECT_TRUE(!saboteur || saboteur->killed > 0);
    saboteur.reset();
    swarm.drain();
    EXPECT_GT(swarm.received(), bursts);
    sleep_ms(20);
    EXPECT_FALSE(swarm.poll());
  }
};

TEST_P(RdSwarm, DeliversOnceAndInOrderWithinThePool) {
  const Trial& trial = GetParam();
  const ScopedEnv pool("VERBSHIM_POOL_SIZE", std::to_string(trial.pool_size));
  const ScopedEnv timeout("VERBSHIM_RD_TIMEOUT", stretched(30));
  const uint32_t hosts = trial.hosts > 16 ? scaled(static_cast<int>(trial.hosts)) : trial.hosts;
  for (int seed = 1; seed <= scaled(trial.seeds) && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    sim::reset(static_cast<int>(hosts), trial.personality);
    run(trial, hosts, seed);
    // Beside the pool: what wakes the host's CQ, and on iWARP what gives each endpoint its number.
    const bool iwarp = trial.personality.link == sim::Link::iwarp;
    // A host that talks to itself holds both ends of that connection, even in a pool of one.
    EXPECT_LE(sim::totals().most_rc_qps,
              std::max(trial.pool_size, 2) + (iwarp ? 2 + trial.endpoints_per_host : 1));
    // A pool that has to evict sends short messages in datagrams.
    EXPECT_TRUE(static_cast<uint32_t>(trial.pool_size) <= hosts || sim::totals().ud_messages == 0);
    expect_nothing_left();
  }
}

INSTANTIATE_TEST_SUITE_P(
    , RdSwarm,
    testing::Values(Trial{"roomy_pool", sim::plain, 8, 2, 64, 20'000, 2000, 2, true},
                    Trial{"pool_of_1_no_faults", sim::plain, 6, 1, 1, 200, 500, 1, false},
                    Trial{"pool_of_1", sim::plain, 6, 2, 1, 20'000, 500, 2, true},
                    Trial{"pool_of_2", sim::irdma, 8, 2, 2, 20'000, 500, 2, true},
                    Trial{"pool_of_4", sim::mana, 16, 2, 4, 20'000, 1000, 2, true},
                    Trial{"device_srq", sim::with_srq, 8, 2, 4, 20'000, 2000, 2, true},
                    Trial{"iwarp", sim::erdma, 8, 2, 4, 20'000, 1000, 2, true},
                    Trial{"endpoints_4096", sim::plain, 256, 16, 8, 200, 8192, 2, true}),
    testing::PrintToStringParamName());

}  // namespace
}  // namespace verbshim::test
