// In what order sends complete when one peer takes nothing.

#include "tests/unit/pool/mock_peer.h"

namespace verbshim::test {
namespace {

class PoolCompletions : public PoolTest {
 protected:
  struct Rig {
    void send(uint64_t id, const Datagrams& to) const {
      post_send(from.qp.get(),
                {.id = id, .sge = from.node.slot(0, 8), .ah = ah.get(), .qpn = to.qp->qp_num});
    }
    void deliver(uint64_t id) const {
      post_recv(live.qp.get(), id, live.node.slot(0));
      send(id, live);
      EXPECT_EQ(next_success(live.node.cq.get()).wr_id, id);
    }
    [[nodiscard]] uint64_t next_done() const { return next_success(from.node.cq.get()).wr_id; }

    Datagrams stalled{1};
    Datagrams live{1};
    Datagrams from{0};
    Ah ah = from.node.device.make_ah(live.node.device.gid());
  };
};

TEST_F(PoolCompletions, ByDefaultWaitForAnEarlierSendToAnyPeer) {
  const Rig rig;
  rig.send(1, rig.stalled);
  rig.deliver(2);
  EXPECT_FALSE(try_completion(rig.from.node.cq.get(), 50));
  post_recv(rig.stalled.qp.get(), 0, rig.stalled.node.slot(0));
  EXPECT_EQ(rig.next_done(), 1);
  EXPECT_EQ(rig.next_done(), 2);
}

TEST_F(PoolCompletions, PerPeerLetAStalledPeerHoldOnlyItsOwnSlots) {
  const ScopedEnv order("VERBSHIM_RD_COMPLETIONS", "per_peer");
  constexpr uint64_t kHeld = 63;  // All of the send queue but one.
  const Rig rig;
  for (uint64_t id = 0; id < kHeld; ++id) rig.send(id, rig.stalled);
  for (uint64_t id = 1000; id < 1100; ++id) {
    rig.deliver(id);
    ASSERT_EQ(rig.next_done(), id);
  }
  for (uint64_t id = 0; id < kHeld; ++id) {
    post_recv(rig.stalled.qp.get(), id, rig.stalled.node.slot(0));
    next_success(rig.stalled.node.cq.get());
    ASSERT_EQ(rig.next_done(), id);
  }
}

TEST_F(PoolCompletions, PerPeerAreFlushedByAnErrorAndDroppedByAReset) {
  const ScopedEnv order("VERBSHIM_RD_COMPLETIONS", "per_peer");
  const Rig rig;
  for (const ibv_qp_state state : {IBV_QPS_RESET, IBV_QPS_ERR}) {
    for (uint64_t id = 0; id < 64; ++id) rig.send(id, id < 32 ? rig.stalled : rig.live);
    set_state(rig.from.qp.get(), state);
    if (state == IBV_QPS_RESET) activate_ud(rig.from.qp.get());
  }
  std::array<uint64_t, 2> next{0, 32};
  for (int count = 0; count < 64; ++count) {
    const ibv_wc wc = next_completion(rig.from.node.cq.get());
    EXPECT_EQ(wc.status, IBV_WC_WR_FLUSH_ERR);
    EXPECT_EQ(wc.wr_id, next.at(wc.wr_id / 32)++);
  }
  EXPECT_FALSE(try_completion(rig.from.node.cq.get()));
}

}  // namespace
}  // namespace verbshim::test
