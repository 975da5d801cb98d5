// Raw connections: when a flow gets one, and that nothing shows it.

#include <random>
#include <thread>

#include "tests/unit/pool/mock_peer.h"
#include "tests/unit/swarm.h"

namespace verbshim::test {
namespace {

// A sender on sim0 and a receiver on sim1 with 16 receives. Receive n has wr_id n.
class PoolRaw : public PoolTest {
 protected:
  static constexpr uint64_t kReceives = 16;

  struct Pair {
    Pair() {
      while (posted < kReceives) post();
    }
    void post(uint32_t length = 1024) {
      post_recv(to.qp.get(), posted, to.node.slot(posted, length));
      ++posted;
    }
    void send(const Datagrams& sender, const Ah& route, Send how = {}) const {
      fill_payload(sender.node.bytes(0, 100), received);
      if (how.sge.addr == 0) how.sge = sender.node.slot(0, 100);
      how.ah = route.get();
      how.qpn = to.qp->qp_num;
      post_send(sender.qp.get(), how);
    }
    ibv_wc receive() {
      const ibv_wc wc = next_success(to.node.cq.get());
      EXPECT_EQ(wc.wr_id, received);
      check_payload(to.node.bytes(wc.wr_id, wc.byte_len).subspan(kGrhSize), received++);
      post();
      return wc;
    }
    // Returns how many RC messages it took.
    uint64_t exchange() {
      const uint64_t before = sim::totals().rc_messages;
      send(from, ah);
      receive();
      for (Deadline deadline; !try_completion(from.node.cq.get()); deadline.pause("a send")) {
        try_completion(to.node.cq.get());
      }
      return sim::totals().rc_messages - before;
    }
    void go_raw() {
      for (Deadline deadline; exchange() != 1;) deadline.pause("a raw connection");
    }

    Datagrams from{0};
    Datagrams to{1};
    Ah ah = from.node.device.make_ah(to.node.device.gid());
    uint64_t posted = 0;
    uint64_t received = 0;
  };
};

TEST_F(PoolRaw, SteadySenderEndsUpWithOneSendForEachMessageAndTheSameCompletions) {
  Pair pair;
  const auto arrival = [&] {
    pair.send(pair.from, pair.ah, {.opcode = IBV_WR_SEND_WITH_IMM, .immediate = 5});
    const ibv_wc wc = pair.receive();
    next_success(pair.from.node.cq.get());
    const auto grh = pair.to.node.bytes(wc.wr_id, kGrhSize);
    return std::tuple(wc.opcode, wc.byte_len, wc.wc_flags, wc.imm_data, wc.qp_num, wc.src_qp,
                      Bytes(grh.begin(), grh.end()));
  };
  const auto in_a_frame = arrival();
  pair.go_raw();
  for (int i = 0; i < 100; ++i) ASSERT_EQ(pair.exchange(), 1);
  EXPECT_EQ(arrival(), in_a_frame);
}

TEST_F(PoolRaw, AnotherSenderGetsTheOldestReceive) {
  Pair pair;
  pair.go_raw();
  const Datagrams other(0);
  pair.send(other, other.node.device.make_ah(pair.to.node.device.gid()));
  EXPECT_EQ(pair.receive().src_qp, other.qp->qp_num);
  next_success(other.node.cq.get());
  pair.exchange();
}

TEST_F(PoolRaw, PlainDatagramGetsTheOldestReceive) {
  Pair pair;
  pair.go_raw();
  const ScopedEnv plain("VERBSHIM_RD", "off");
  const Datagrams stranger(0);
  pair.send(stranger, stranger.node.device.make_ah(pair.to.node.device.gid()));
  EXPECT_EQ(pair.receive().src_qp, stranger.qp->qp_num);
  pair.exchange();
}

TEST_F(PoolRaw, SenderWaitsForAReceive) {
  Pair pair;
  pair.go_raw();
  for (uint64_t i = 0; i < kReceives; ++i) {
    pair.send(pair.from, pair.ah);
    next_success(pair.from.node.cq.get());
    next_success(pair.to.node.cq.get());
  }
  pair.received = pair.posted;
  pair.send(pair.from, pair.ah);
  EXPECT_FALSE(try_completion(pair.from.node.cq.get(), 20));
  pair.post();
  next_success(pair.from.node.cq.get());
  pair.receive();
}

TEST_F(PoolRaw, FailuresAreThoseOfFramesAndTakeOneReceiveAtMost) {
  const auto outcome = [](auto make_request) {
    Pair pair;
    pair.go_raw();
    pair.send(pair.from, pair.ah, make_request(pair));
    const ibv_wc_status status = next_completion(pair.from.node.cq.get()).status;
    if (status == IBV_WC_REM_INV_REQ_ERR) {
      const ibv_wc failed = next_completion(pair.to.node.cq.get());
      EXPECT_EQ(failed.status, IBV_WC_LOC_LEN_ERR);
      EXPECT_EQ(failed.wr_id, pair.received++);
    }
    pair.exchange();
    return status;
  };
  EXPECT_EQ(outcome([](const Pair& pair) { return Send{.sge = pair.from.node.slot(0, 1000)}; }),
            IBV_WC_REM_INV_REQ_ERR);
  EXPECT_EQ(outcome([](const Pair&) { return Send{.qkey = kQkey + 1}; }),
            IBV_WC_REM_INV_RD_REQ_ERR);
  EXPECT_EQ(outcome([](const Pair& pair) {
              return Send{.sge = {pair.from.node.slot(0).addr, 8, 0x7fffff}};
            }),
            IBV_WC_LOC_PROT_ERR);
}

TEST_F(PoolRaw, NewQkeyHoldsAtOnce) {
  Pair pair;
  pair.go_raw();
  ibv_qp_attr attr{};
  attr.qkey = kQkey + 1;
  check(ibv_modify_qp(pair.to.qp.get(), &attr, IBV_QP_QKEY), "ibv_modify_qp");
  pair.send(pair.from, pair.ah);
  EXPECT_EQ(next_completion(pair.from.node.cq.get()).status, IBV_WC_REM_INV_RD_REQ_ERR);
}

TEST_F(PoolRaw, SolicitedMessageWakesASleeperAndNoOtherDoes) {
  Pair pair;
  pair.go_raw();
  check(ibv_req_notify_cq(pair.to.node.cq.get(), 1), "ibv_req_notify_cq");
  pair.exchange();
  EXPECT_FALSE(is_readable(pair.to.node.channel->fd, 20));
  pair.send(pair.from, pair.ah, {.flags = IBV_SEND_SIGNALED | IBV_SEND_SOLICITED});
  next_cq_event(pair.to.node.channel.get());
  pair.receive();
}

// This device flushes late, and drops the completions of a queue pair that is destroyed.
TEST_F(PoolRaw, ErrorStateKeepsWhatHasLandedAndFlushesTheRestInOrder) {
  sim::reset(2, sim::irdma);
  Pair pair;
  pair.go_raw();
  pair.send(pair.from, pair.ah);
  next_success(pair.from.node.cq.get());
  set_state(pair.to.qp.get(), IBV_QPS_ERR);
  EXPECT_EQ(next_success(pair.to.node.cq.get()).wr_id, pair.received++);
  for (uint64_t id = pair.received; id < pair.posted; ++id) {
    const ibv_wc wc = next_completion(pair.to.node.cq.get());
    EXPECT_EQ(wc.status, IBV_WC_WR_FLUSH_ERR);
    EXPECT_EQ(wc.wr_id, id);
  }
}

TEST_F(PoolRaw, PostDuringAnErrorFlushesNothingThatTheDeviceStillHas) {
  sim::Personality slow = sim::irdma;
  slow.flush_delay = 1s;
  sim::reset(2, slow);
  Pair pair;
  pair.go_raw();
  std::thread failing([&] { set_state(pair.to.qp.get(), IBV_QPS_ERR); });
  sleep_ms(20);
  pair.post();
  EXPECT_FALSE(try_completion(pair.to.node.cq.get()));
  failing.join();
  for (uint64_t id = pair.received; id < pair.posted; ++id) {
    EXPECT_EQ(next_completion(pair.to.node.cq.get()).wr_id, id);
  }
}

TEST_F(PoolRaw, QueueOfShortMessagesGoesBackToSharingFrames) {
  Pair pair;
  pair.go_raw();
  const auto sends_for_a_burst = [&] {
    const uint64_t before = sim::totals().rc_messages;
    for (uint64_t i = 0; i < kReceives; ++i) {
      post_send(
          pair.from.qp.get(),
          {.sge = pair.from.node.slot(0, 100), .ah = pair.ah.get(), .qpn = pair.to.qp->qp_num});
    }
    for (uint64_t i = 0; i < kReceives; ++i) {
      next_success(pair.to.node.cq.get());
      pair.post();
    }
    for (uint64_t i = 0; i < kReceives; ++i) next_success(pair.from.node.cq.get());
    return sim::totals().rc_messages - before;
  };
  for (Deadline deadline; sends_for_a_burst() >= kReceives;) deadline.pause("shared frames");
}

TEST_F(PoolRaw, XrcSenderGetsOneToo) {
  XrcRig rig;
  for (int i = 0; i < 8; ++i) rig.post(0);
  const auto sends_for_a_message = [&] {
    const uint64_t before = sim::totals().rc_messages;
    rig.exchange(0, 20000);
    return sim::totals().rc_messages - before;
  };
  for (Deadline deadline; sends_for_a_message() != 1;) deadline.pause("a raw connection");
}

// Long messages earn a raw connection soon, so many come and go in a short run.
TEST_F(PoolRaw, NothingIsLostOrDoubledWhileConnectionsBreakAndSendersChange) {
  const ScopedEnv quiet("VERBSHIM_LOG", "error");
  for (uint32_t seed = 1; seed <= static_cast<uint32_t>(scaled(20)); ++seed) {
    SCOPED_TRACE(seed);
    sim::reset(3, seed % 2 == 0 ? sim::irdma : sim::with_srq);
    sim::set_faults({.seed = seed, .delayed = 0.1});
    std::minstd_rand random(seed);
    Swarm swarm(3, 1, 40000);
    for (int message = 0; message < 300; ++message) {
      const uint32_t from = message > 100 && random() % 32 == 0 ? 2 : 0;
      swarm.send(from, 1, random() % 4 == 0 ? 20 : 30000 + random() % 10000);
      if (random() % 2 == 0) swarm.drain();
      if (message > 40 && random() % 48 == 0) sim::kill_connections(1);
    }
    swarm.drain();
  }
}

}  // namespace
}  // namespace verbshim::test
