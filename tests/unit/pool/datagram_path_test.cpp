// Short messages to more peers than the pool has connections for.

#include <random>

#include "tests/unit/pool/mock_peer.h"
#include "tests/unit/swarm.h"

namespace verbshim::test {
namespace {

// Endpoint 0 has a pool of four connections for sixteen peers.
class PoolDatagrams : public PoolTest {
 protected:
  static constexpr uint32_t kHosts = 17;

  void SetUp() override {
    PoolTest::SetUp();
    sim::reset(kHosts);
  }

  // Returns how many connections were asked for.
  static uint64_t round(Swarm& swarm, uint32_t length = Swarm::kShortest) {
    const uint64_t before = sim::totals().connection_requests;
    for (uint32_t peer = 1; peer < kHosts; ++peer) {
      swarm.send(0, peer, length);
      swarm.send(peer, 0, length);
    }
    swarm.drain();
    return sim::totals().connection_requests - before;
  }
  static void settle(Swarm& swarm) {
    for (Deadline deadline; round(swarm) != 0;) deadline.pause("a round with no new connection");
  }

 private:
  const ScopedEnv size_{"VERBSHIM_POOL_SIZE", "4"};
  const ScopedEnv quiet_{"VERBSHIM_LOG", "error"};
};

TEST_F(PoolDatagrams, ConnectionsStopChangingHands) {
  Swarm swarm(kHosts, 1);
  settle(swarm);
  const uint64_t datagrams = sim::totals().ud_messages;
  uint64_t requests = 0;
  for (int i = 0; i < 20; ++i) requests += round(swarm);
  EXPECT_EQ(requests, 0);
  EXPECT_GE(sim::totals().ud_messages - datagrams, 20 * 2 * (kHosts - 1 - 4));
}

TEST_F(PoolDatagrams, LongMessageTakesAConnectionAndKeepsItsPlace) {
  Swarm swarm(kHosts, 1, 20000);
  settle(swarm);
  for (uint32_t peer = 1; peer < kHosts; ++peer) {
    for (const uint32_t length : {16, 900, 2000, 16, 20000, 16}) swarm.send(0, peer, length);
  }
  swarm.drain();
}

TEST_F(PoolDatagrams, LossAndDelayChangeNothing) {
  for (uint32_t seed = 1; seed <= static_cast<uint32_t>(scaled(10)); ++seed) {
    SCOPED_TRACE(seed);
    sim::reset(kHosts);
    Swarm swarm(kHosts, 1, 900);
    settle(swarm);
    sim::set_faults({.seed = seed, .loss = 0.05, .delayed = 0.2});
    std::minstd_rand random(seed);
    const uint64_t datagrams = sim::totals().ud_messages;
    for (int message = 0; message < 300; ++message) {
      const uint32_t peer = 1 + random() % (kHosts - 1);
      const uint32_t length = Swarm::kShortest + random() % 880;
      random() % 2 == 0 ? swarm.send(0, peer, length) : swarm.send(peer, 0, length);
    }
    swarm.drain();
    EXPECT_GT(sim::totals().ud_messages - datagrams, 100);
  }
}

TEST_F(PoolDatagrams, PeerThatHasGoneFailsTheSend) {
  const ScopedEnv timeout("VERBSHIM_RD_TIMEOUT", stretched(2));
  Swarm swarm(kHosts, 1);
  settle(swarm);
  for (uint32_t peer = 1; peer <= 6; ++peer) swarm.destroy(peer);
  for (uint32_t peer = 1; peer <= 6; ++peer) swarm.send(0, peer);
  for (uint32_t peer = 1; peer <= 6; ++peer) {
    EXPECT_EQ(next_completion(swarm.node(0).cq.get()).status, IBV_WC_RETRY_EXC_ERR);
  }
}

}  // namespace
}  // namespace verbshim::test
