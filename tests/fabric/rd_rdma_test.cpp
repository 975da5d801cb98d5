// What reliable datagrams can do and UD cannot: large messages, RDMA and atomics.

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>

#include "tests/fabric/rd_endpoint.h"

namespace verbshim::test {
namespace {

constexpr size_t kLargestMessage = size_t{1} << 30;

class RdRdma : public testing::Test {
 protected:
  explicit RdRdma(uint64_t ops = kRdmaOps)
      : initiator_(near_, {.send_ops = ops}), target_(far_, {.send_ops = ops}) {}

  ibv_wc_status write(const RdEndpoint& peer, const Buffer& memory, uint64_t seed) {
    fill_payload(local_.bytes(), seed);
    return initiator_.perform(peer.address(),
                              remote_access(seed, IBV_WR_RDMA_WRITE, local_.sge(), memory));
  }

  ibv_wc_status read(const RdEndpoint& peer, const Buffer& memory) {
    return initiator_.perform(peer.address(),
                              remote_access(0, IBV_WR_RDMA_READ, local_.sge(), memory));
  }

  static bool is_untouched(const Buffer& memory) {
    return std::ranges::all_of(memory.bytes(), [](uint8_t byte) { return byte == 0; });
  }

  static void grant(const RdEndpoint& endpoint, unsigned access) {
    ibv_qp_attr attr{};
    attr.qp_access_flags = access;
    check(ibv_modify_qp(endpoint.qp(), &attr, IBV_QP_ACCESS_FLAGS), "ibv_modify_qp");
  }

  Node near_{Site::near};
  Node far_{Site::far};
  Buffer local_{near_.pd(), kLong};
  Buffer remote_{far_.pd(), kLong};
  RdEndpoint initiator_;
  RdEndpoint target_;
};

// $TEST_LARGE_BYTES raises the size, up to the limit of 1 GiB.
TEST_F(RdRdma, ALargeMessageArrivesWhole) {
  const char* setting = std::getenv("TEST_LARGE_BYTES");
  const size_t length = setting != nullptr ? std::stoul(setting) : (size_t{2} << 20) + 1;
  RdEndpoint sender(near_, {.depth = 1, .capacity = length});
  RdEndpoint receiver(far_, {.depth = 1, .capacity = length});
  sender.send(receiver.address(), 1, length);
  const int patience_ms = kPatienceMs + static_cast<int>(length >> 10);
  receiver.inbox().verify(next_completion(receiver.inbox().cq(), patience_ms), 1, length);
  sender.outbox().confirm(1);
}

TEST_F(RdRdma, AMessagePastTheLimitIsRefused) {
  Send request = initiator_.addressed(target_.address(), {.id = 1, .sge = local_.sge()});
  request.sge.length = kLargestMessage + 1;
  post_send(initiator_.qp(), request);
  EXPECT_EQ(initiator_.outbox().outcome(1), IBV_WC_LOC_LEN_ERR);
  initiator_.deliver(target_, 2);
}

TEST_F(RdRdma, WritesAndReadsReachAnyPeer) {
  const Node third(Site::far);
  const Buffer third_memory(third.pd(), kLong);
  const RdEndpoint third_peer(third, {.send_ops = kRdmaOps});
  ASSERT_EQ(write(target_, remote_, 1), IBV_WC_SUCCESS);
  ASSERT_EQ(write(third_peer, third_memory, 2), IBV_WC_SUCCESS);
  check_payload(remote_.bytes(), 1);
  check_payload(third_memory.bytes(), 2);

  fill_payload(remote_.bytes(), 3);
  const Send request = remote_access(4, IBV_WR_RDMA_READ, local_.sge(), remote_);
  post_extended(initiator_.qp(), initiator_.addressed(target_.address(), request), {});
  const ibv_wc wc = next_success(initiator_.outbox().cq());
  EXPECT_EQ(wc.opcode, IBV_WC_RDMA_READ);
  EXPECT_EQ(wc.byte_len, kLong);
  EXPECT_EQ(wc.qp_num, initiator_.qp()->qp_num);
  check_payload(local_.bytes(), 3);
  EXPECT_TRUE(stays_empty(target_.inbox().cq()));
}

TEST_F(RdRdma, AQueuePairCanReachItsOwnMemory) {
  const Buffer own(near_.pd(), kLong);
  ASSERT_EQ(write(initiator_, own, 1), IBV_WC_SUCCESS);
  check_payload(own.bytes(), 1);
}

TEST_F(RdRdma, AMessageAfterAWriteFindsItDone) {
  for (uint64_t id = 0; id != 8; id += 2) {
    fill_payload(local_.bytes(), id);
    const Send request = remote_access(id, IBV_WR_RDMA_WRITE, local_.sge(), remote_);
    post_extended(initiator_.qp(), initiator_.addressed(target_.address(), request), {});
    initiator_.send(target_.address(), id + 1, kShort);
    target_.expect(id + 1, kShort);
    check_payload(remote_.bytes(), id);
    initiator_.outbox().confirm(id, 2);
  }
}

TEST_F(RdRdma, ABadKeyHarmsNoOtherFlow) {
  RdEndpoint bystander(near_);
  RdEndpoint listener(far_);
  initiator_.deliver(target_, 0);
  Send bad = remote_access(1, IBV_WR_RDMA_WRITE, local_.sge(), remote_);
  bad.rkey ^= 0x5a5a00;
  fill_payload(local_.bytes(), 1);

  for (uint64_t id = 0; id != 8; ++id) bystander.send(listener.address(), id, kLong >> id);
  post_extended(initiator_.qp(), initiator_.addressed(target_.address(), bad), {});
  initiator_.send(target_.address(), 2, kShort);
  initiator_.send(listener.address(), 3, 0, {.qkey = kQkey + 1});
  EXPECT_NE(initiator_.outbox().outcome(1), IBV_WC_SUCCESS);
  initiator_.outbox().confirm(2);
  EXPECT_EQ(initiator_.outbox().outcome(3), IBV_WC_REM_INV_RD_REQ_ERR);
  target_.expect(2, kShort);
  for (uint64_t id = 0; id != 8; ++id) listener.expect(id, kLong >> id);
  bystander.outbox().confirm(0, 8);

  EXPECT_TRUE(is_untouched(remote_));
  ASSERT_EQ(write(target_, remote_, 4), IBV_WC_SUCCESS);
  check_payload(remote_.bytes(), 4);
}

TEST_F(RdRdma, KeysBelongToTheTargetsProtectionDomain) {
  const Pd other_pd = make_pd(far_.context());
  const Buffer foreign(other_pd.get(), kLong);
  fill_payload(foreign.bytes(), 1);
  const ibv_wc_status status = read(target_, foreign);
  // An iWARP device may end the connection without saying why.
  const bool iwarp = near_.context()->device->transport_type == IBV_TRANSPORT_IWARP;
  EXPECT_TRUE(iwarp ? status != IBV_WC_SUCCESS : status == IBV_WC_REM_ACCESS_ERR) << status;
  EXPECT_TRUE(is_untouched(local_));
}

TEST_F(RdRdma, AQueuePairThatGaveNoConsentOpensNoMemory) {
  RdEndpoint closed(far_);
  // A large message makes a connection in the receiver's protection domain.
  initiator_.deliver(closed, 0, kLong);
  EXPECT_EQ(write(closed, remote_, 1), IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(read(closed, remote_), IBV_WC_REM_ACCESS_ERR);
  EXPECT_TRUE(is_untouched(remote_));
  check_payload(local_.bytes(), 1);
  initiator_.deliver(closed, 2);
}

TEST_F(RdRdma, ConsentCanBeGivenInPartAndTakenBack) {
  const RdEndpoint owner(far_);
  grant(owner, IBV_ACCESS_REMOTE_READ);
  EXPECT_EQ(read(owner, remote_), IBV_WC_SUCCESS);
  EXPECT_EQ(write(owner, remote_, 1), IBV_WC_REM_ACCESS_ERR);
  EXPECT_TRUE(is_untouched(remote_));
  grant(owner, IBV_ACCESS_REMOTE_WRITE);
  EXPECT_EQ(write(owner, remote_, 2), IBV_WC_SUCCESS);
  EXPECT_EQ(read(owner, remote_), IBV_WC_REM_ACCESS_ERR);
  check_payload(remote_.bytes(), 2);
  grant(owner, IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ);
  EXPECT_EQ(read(owner, remote_), IBV_WC_SUCCESS);
  grant(owner, 0);
  EXPECT_NE(write(owner, remote_, 3), IBV_WC_SUCCESS);
  check_payload(remote_.bytes(), 2);
}

TEST_F(RdRdma, AWrongQkeyOpensNoMemory) {
  ASSERT_EQ(write(target_, remote_, 1), IBV_WC_SUCCESS);
  fill_payload(local_.bytes(), 2);
  Send request = remote_access(2, IBV_WR_RDMA_WRITE, local_.sge(), remote_);
  request.qkey = kQkey + 1;
  EXPECT_EQ(initiator_.perform(target_.address(), request), IBV_WC_REM_INV_RD_REQ_ERR);
  check_payload(remote_.bytes(), 1);
  EXPECT_EQ(write(target_, remote_, 3), IBV_WC_SUCCESS);
}

// For devices that have atomics.
class RdAtomic : public RdRdma {
 protected:
  RdAtomic() : RdRdma(kAllOps) {}

  // Returns the old value.
  uint64_t update(ibv_wr_opcode opcode, const Operands& operands) {
    const Send request = remote_access(1, opcode, local_.sge(0, sizeof(uint64_t)), remote_);
    EXPECT_EQ(initiator_.perform(target_.address(), request, operands), IBV_WC_SUCCESS);
    return first_word(local_);
  }
};

TEST_F(RdAtomic, AddsAndSwaps) {
  EXPECT_EQ(update(IBV_WR_ATOMIC_FETCH_AND_ADD, {.compare_add = 5}), 0U);
  EXPECT_EQ(update(IBV_WR_ATOMIC_CMP_AND_SWP, {.compare_add = 4, .swap = 8}), 5U);
  EXPECT_EQ(update(IBV_WR_ATOMIC_CMP_AND_SWP, {.compare_add = 5, .swap = 9}), 5U);
  EXPECT_EQ(first_word(remote_), 9U);
}

TEST_F(RdAtomic, AnAdditionBeforeABadKeyIsNotRepeated) {
  const Send add = initiator_.addressed(
      target_.address(), remote_access(1, IBV_WR_ATOMIC_FETCH_AND_ADD, local_.sge(0, 8), remote_));
  Send bad = add;
  bad.rkey ^= 0x5a5a00;
  for (const Send& request : {add, add, bad, add}) post_extended(initiator_.qp(), request, {1});
  initiator_.outbox().confirm(1);
  initiator_.outbox().confirm(1);
  EXPECT_EQ(initiator_.outbox().outcome(1), IBV_WC_REM_ACCESS_ERR);
  const bool last_ran = initiator_.outbox().outcome(1) == IBV_WC_SUCCESS;
  EXPECT_EQ(update(IBV_WR_ATOMIC_FETCH_AND_ADD, {}), last_ran ? 3U : 2U);
}

// Soft-iWARP has no RDMA write with immediate data.
using RdWrite = RdRdma;

TEST_F(RdWrite, AWriteWithImmediateDataTakesAReceive) {
  fill_payload(local_.bytes(), 1);
  Send request = remote_access(1, IBV_WR_RDMA_WRITE_WITH_IMM, local_.sge(), remote_);
  request.immediate = 77;
  ASSERT_EQ(initiator_.perform(target_.address(), request), IBV_WC_SUCCESS);
  const ibv_wc wc = next_success(target_.inbox().cq());
  EXPECT_EQ(wc.opcode, IBV_WC_RECV_RDMA_WITH_IMM);
  EXPECT_EQ(wc.imm_data, 77U);
  EXPECT_EQ(wc.byte_len, kLong);
  EXPECT_EQ(wc.src_qp, initiator_.qp()->qp_num);
  check_payload(remote_.bytes(), 1);
}

// For runs in which something outside keeps breaking connections.
using RdUnderFire = RdAtomic;

TEST_F(RdUnderFire, AnAtomicOperationRunsAtMostOnce) {
  const Send add = remote_access(1, IBV_WR_ATOMIC_FETCH_AND_ADD, local_.sge(0, 8), remote_);
  uint64_t least = 0;
  uint64_t most = 0;
  int failures = 0;
  for (Deadline deadline(4 * kPatienceMs); failures < 6 || least != most;) {
    if (initiator_.perform(target_.address(), add, {1}) == IBV_WC_SUCCESS) {
      ASSERT_GE(first_word(local_), least);
      ASSERT_LE(first_word(local_), most);
      least = most = first_word(local_) + 1;
    } else {
      ++failures;
      ++most;
    }
    deadline.pause("broken connections");
  }
}

}  // namespace
}  // namespace verbshim::test
