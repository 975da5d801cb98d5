// ibv_wr_*(), inline data and ibv_query_qp(), which must be the same whether the device or the
// plugin has them.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "tests/gaps/gap_rig.h"

namespace verbshim::test {
namespace {

constexpr uint32_t kInline = 48;
constexpr int kEveryAttribute = 2 * IBV_QP_DEST_QPN - 1;
constexpr uint64_t kSendOps =
    IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ;

class GapQp : public testing::Test {
 protected:
  void SetUp() override { rig.cq = rig.device.make_cq(); }

  GapRig rig;
};

class GapQpEx : public GapQp {
 protected:
  ibv_qp_ex* connect(ibv_srq* srq = nullptr) {
    connection = &rig.connect(
        {.send_cq = rig.cq.get(), .srq = srq, .inline_bytes = kInline, .send_ops = kSendOps});
    return check(ibv_qp_to_qp_ex(connection->near.get()), "ibv_qp_to_qp_ex");
  }

  void add_send(ibv_qp_ex* qp, uint64_t number) {
    qp->wr_id = number;
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_send(qp);
    const ibv_sge sge = rig.outgoing(number);
    ibv_wr_set_sge(qp, sge.lkey, sge.addr, sge.length);
  }

  void expect_sent(uint64_t number, uint32_t length = GapRig::kSlot) {
    rig.expect_at_far_end(number, length);
    EXPECT_EQ(next_success(rig.cq.get()).wr_id, number);
  }

  const GapRig::Connection* connection = nullptr;
};

TEST_F(GapQpEx, BatchesOfEverySizeArriveInOrder) {
  ibv_qp_ex* qp = connect();
  uint64_t number = 0;
  for (const uint64_t size : {1, 0, 5, 60, 2, 33}) {
    rig.post_far_receives(*connection, number, size);
    ibv_wr_start(qp);
    for (uint64_t i = 0; i < size; ++i) add_send(qp, number + i);
    ASSERT_EQ(ibv_wr_complete(qp), 0);
    for (uint64_t i = 0; i < size; ++i) expect_sent(number++);
  }
}

TEST_F(GapQpEx, InlineDataIsTakenAtTheCall) {
  const bool is_native = std::getenv("TEST_NATIVE_VERBS") != nullptr;
  const Srq srq = rig.device.make_srq(4);
  for (ibv_srq* shared : {static_cast<ibv_srq*>(nullptr), srq.get()}) {
    ibv_qp_ex* qp = connect(shared);
    rig.post_far_receives(*connection, 0, 8);
    std::array<uint8_t, kInline> data{};
    ibv_wr_start(qp);
    for (uint64_t number = 0; number < 8; ++number) {
      fill_payload(data, number);
      qp->wr_id = number;
      // The manual does not ask for the second flag, and Soft-RoCE's provider does.
      qp->wr_flags = IBV_SEND_SIGNALED | (number % 2 == 0 || is_native ? IBV_SEND_INLINE : 0);
      ibv_wr_send(qp);
      ibv_wr_set_inline_data(qp, data.data(), data.size());
      data = {};
    }
    ASSERT_EQ(ibv_wr_complete(qp), 0);
    for (uint64_t number = 0; number < 8; ++number) expect_sent(number, kInline);
  }
  rig.disconnect();
}

TEST_F(GapQpEx, WritesAndReadsInOneBatch) {
  ibv_qp_ex* qp = connect();
  const ibv_sge source = rig.outgoing(1);
  const ibv_sge target = rig.outgoing(2);
  ibv_wr_start(qp);
  qp->wr_flags = 0;
  ibv_wr_rdma_write(qp, rig.peer_memory.rkey(), rig.peer_memory.address());
  ibv_wr_set_sge_list(qp, 1, &source);
  qp->wr_id = 9;
  qp->wr_flags = IBV_SEND_SIGNALED;
  ibv_wr_rdma_read(qp, rig.peer_memory.rkey(), rig.peer_memory.address());
  ibv_wr_set_sge_list(qp, 1, &target);
  ASSERT_EQ(ibv_wr_complete(qp), 0);
  const ibv_wc wc = next_success(rig.cq.get());
  EXPECT_EQ(wc.wr_id, 9);
  EXPECT_EQ(wc.opcode, IBV_WC_RDMA_READ);
  EXPECT_TRUE(is_payload(rig.memory.bytes(2 * size_t{GapRig::kSlot}, GapRig::kSlot), 1));
}

TEST_F(GapQpEx, BatchThatIsAbortedOrAtFaultPostsNothing) {
  ibv_qp_ex* qp = connect();
  rig.post_far_receives(*connection, 3, 1);
  ibv_wr_start(qp);
  add_send(qp, 1);
  ibv_wr_abort(qp);

  ibv_wr_start(qp);
  add_send(qp, 2);
  ibv_wr_send(qp);
  ibv_wr_set_inline_data(qp, rig.memory.data(), 4096);
  EXPECT_NE(ibv_wr_complete(qp), 0);

  ibv_wr_start(qp);
  add_send(qp, 3);
  ASSERT_EQ(ibv_wr_complete(qp), 0);
  expect_sent(3);
}

using GapInline = GapQp;

TEST_F(GapInline, NeedsNoKeyAndLeavesTheBufferFreeAtOnce) {
  constexpr uint64_t kDepth = 16;
  const auto& connection =
      rig.connect({.send_cq = rig.cq.get(), .send_depth = kDepth, .inline_bytes = kInline});
  const auto length = [](uint64_t number) { return static_cast<uint32_t>(1 + number % kInline); };
  for (uint64_t first = 0; first < 10 * kDepth; first += kDepth) {
    rig.post_far_receives(connection, first, kDepth);
    for (uint64_t number = first; number < first + kDepth; ++number) {
      std::array<uint8_t, kInline> data{};
      fill_payload(data, number);
      const unsigned signalled = number + 1 == first + kDepth ? IBV_SEND_SIGNALED : 0;
      post_send(connection.near.get(),
                {.sge = {reinterpret_cast<uintptr_t>(data.data()), length(number), 0},
                 .flags = IBV_SEND_INLINE | signalled});
      std::ranges::fill(data, 0);
    }
    for (uint64_t number = first; number < first + kDepth; ++number) {
      rig.expect_at_far_end(number, length(number));
    }
    next_success(rig.cq.get());
  }
}

TEST_F(GapInline, ChainStopsAtARequestThatIsTooLong) {
  const auto& connection = rig.connect({.send_cq = rig.cq.get(), .inline_bytes = kInline});
  rig.post_far_receives(connection, 0, 3);
  std::array sges{rig.outgoing(0), rig.outgoing(1, kInline), rig.memory.sge(0, 4096)};
  std::array<ibv_send_wr, 3> chain{};
  for (size_t i = 0; i < chain.size(); ++i) {
    chain[i].next = i + 1 < chain.size() ? &chain[i + 1] : nullptr;
    chain[i].sg_list = &sges[i];
    chain[i].num_sge = 1;
    chain[i].opcode = IBV_WR_SEND;
    chain[i].send_flags = i == 0 ? 0 : IBV_SEND_INLINE;
  }
  ibv_send_wr* bad = nullptr;
  EXPECT_NE(ibv_post_send(connection.near.get(), chain.data(), &bad), 0);
  EXPECT_EQ(bad, &chain[2]);
  rig.expect_at_far_end(0);
  rig.expect_at_far_end(1, kInline);
}

using GapQuery = GapQp;

TEST_F(GapQuery, GivesWhatTheProgramSet) {
  const auto& connection = rig.connect({.send_cq = rig.cq.get(), .inline_bytes = kInline});
  ibv_qp_attr attr{};
  ibv_qp_init_attr init{};
  ASSERT_EQ(ibv_query_qp(connection.near.get(), &attr, kEveryAttribute, &init), 0);
  EXPECT_EQ(attr.qp_state, IBV_QPS_RTS);
  EXPECT_GE(attr.cap.max_send_wr, 64);
  EXPECT_GE(attr.cap.max_inline_data, kInline);
  EXPECT_GE(init.cap.max_inline_data, kInline);
  EXPECT_EQ(init.send_cq, rig.cq.get());
  if (is_iwarp(rig.device.context())) return;
  EXPECT_EQ(attr.dest_qp_num, connection.far->qp_num);
  EXPECT_EQ(attr.path_mtu, LinkSpec().mtu);
  EXPECT_EQ(attr.retry_cnt, LinkSpec().retry_count);
}

TEST_F(GapQuery, ShowsAFailureThatNoVerbCaused) {
  const auto& connection = rig.connect({.send_cq = rig.cq.get()});
  post_send(connection.near.get(), {.sge = rig.outgoing(0),
                                    .opcode = IBV_WR_RDMA_READ,
                                    .remote_address = rig.peer_memory.address(),
                                    .rkey = rig.peer_memory.rkey() + 1});
  EXPECT_NE(next_completion(rig.cq.get()).status, IBV_WC_SUCCESS);
  for (Deadline deadline; state_of(connection.near.get()) != IBV_QPS_ERR;) {
    deadline.pause("the error state");
  }
}

using GapSrq = GapQp;

TEST_F(GapSrq, HoldsWhatTheLimitsPromise) {
  const ibv_device_attr limits = rig.device.attributes();
  ASSERT_GE(limits.max_srq_wr, 64);
  ASSERT_GE(limits.max_srq_sge, 1);
  const Srq srq = rig.device.make_srq(64, limits.max_srq_sge);
  const auto& connection = rig.connect({.send_cq = rig.cq.get(), .srq = srq.get()});
  for (uint64_t number = 0; number < 64; ++number) rig.send_to_near_end(connection, number);
  for (uint64_t number = 0; number < 64; ++number) {
    rig.expect_at_near_end(next_completion(rig.cq.get()), connection, number);
  }
  rig.disconnect();
}

}  // namespace
}  // namespace verbshim::test
