// What a process holds for many RD queue pairs.

#include <filesystem>

#include "tests/unit/pool/mock_peer.h"
#include "tests/unit/swarm.h"

namespace verbshim::test {
namespace {

using PoolPorts = PoolTest;

int64_t descriptors_with(uint32_t queue_pairs) {
  const Swarm swarm(1, queue_pairs);
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

TEST_F(PoolPorts, DescriptorsDoNotGrowWithQueuePairs) {
  EXPECT_EQ(descriptors_with(100), descriptors_with(1));
}

TEST_F(PoolPorts, ManyQueuePairsShareAFewPortsAndAreAllReached) {
  const ScopedEnv ports("VERBSHIM_POOL_PORTS", "20480-20543");
  Swarm swarm(2, scaled(200));
  EXPECT_LE(sim::usage(1).cm_ids, 3);
  for (uint32_t endpoint = 1; endpoint < swarm.size(); endpoint += 2) swarm.send(0, endpoint);
  swarm.drain();
}

// The shared completion channel must wake the queue pair that a plain datagram is for.
TEST_F(PoolPorts, SleeperIsWokenByAPlainDatagramToAnyQueuePair) {
  const Node node(1);
  std::deque<Qp> receivers;
  for (uint64_t id = 0; id < 3; ++id) {
    receivers.push_back(make_qp(node.device.pd(), {.type = IBV_QPT_UD, .send_cq = node.cq.get()}));
    activate_ud(receivers.back().get());
    post_recv(receivers.back().get(), id, node.slot(id));
  }
  const ScopedEnv plain("VERBSHIM_RD", "off");
  const Datagrams stranger(0);
  const Ah ah = stranger.node.device.make_ah(node.device.gid());
  for (uint64_t id = 0; id < 3; ++id) {
    check(ibv_req_notify_cq(node.cq.get(), 0), "ibv_req_notify_cq");
    post_send(stranger.qp.get(),
              {.sge = stranger.node.slot(0, 8), .ah = ah.get(), .qpn = receivers[id]->qp_num});
    next_cq_event(node.channel.get());
    EXPECT_EQ(next_success(node.cq.get()).wr_id, id);
  }
}

}  // namespace
}  // namespace verbshim::test
