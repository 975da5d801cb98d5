// The programs' memory and keys, on a standby.

#include <sys/mman.h>

#include <algorithm>

#include "tests/failover/machines.h"

namespace verbshim::test {
namespace {

class Mirror : public testing::Test {
 protected:
  Mirror() { machines_.introduce(initiator_, target_); }

  void move() {
    sim::set_link(kFar, false);
    machines_.deliver(initiator_, target_);
  }
  void post(const Send& request, const Operands& operands = {}) {
    post_extended(initiator_.qp(), initiator_.addressed(target_.address(), request), operands);
  }
  ibv_wc_status outcome() { return machines_.next_completion(initiator_.outbox().cq()).status; }
  ibv_wc_status perform(const Send& request, const Operands& operands = {}) {
    post(request, operands);
    return outcome();
  }
  Send write_to(const Buffer& memory, uint64_t seed) {
    fill_payload(local_.bytes(), seed);
    return remote_access(seed, IBV_WR_RDMA_WRITE, local_.sge(), memory);
  }
  static bool is_untouched(const Buffer& memory) {
    return std::ranges::count(memory.bytes(), 0) == std::ssize(memory.bytes());
  }

  const ScopedEnv quiet_{"VERBSHIM_LOG", "error"};
  Machines machines_;
  const Buffer local_{machines_.near.pd(), kLong};
  Buffer remote_{machines_.far.pd(), kLong};
  RdEndpoint initiator_{machines_.near, {.send_ops = kAllOps, .inline_bytes = kShort}};
  RdEndpoint target_{machines_.far, {.send_ops = kAllOps}};
};

TEST_F(Mirror, RdmaAndAtomicsGoOnAfterTheMove) {
  ASSERT_EQ(perform(write_to(remote_, 1)), IBV_WC_SUCCESS);
  move();
  ASSERT_EQ(perform(write_to(remote_, 2)), IBV_WC_SUCCESS);
  check_payload(remote_.bytes(), 2);
  fill_payload(remote_.bytes(), 3);
  ASSERT_EQ(perform(remote_access(3, IBV_WR_RDMA_READ, local_.sge(), remote_)), IBV_WC_SUCCESS);
  check_payload(local_.bytes(), 3);
  const uint64_t before = first_word(remote_);
  ASSERT_EQ(perform(remote_access(4, IBV_WR_ATOMIC_FETCH_AND_ADD, local_.sge(0, 8), remote_), {5}),
            IBV_WC_SUCCESS);
  EXPECT_EQ(first_word(local_), before);
  EXPECT_EQ(first_word(remote_), before + 5);
}

TEST_F(Mirror, AnAtomicInFlightFailsAndIsNeverReplayed) {
  ASSERT_EQ(perform(remote_access(0, IBV_WR_RDMA_READ, local_.sge(), remote_)), IBV_WC_SUCCESS);
  const Send add = remote_access(1, IBV_WR_ATOMIC_FETCH_AND_ADD, local_.sge(0, 8), remote_);
  // It runs, and its answer is lost.
  sim::set_link_at(sim::totals().steps + 2, kFar, false);
  EXPECT_EQ(perform(add, {1}), IBV_WC_RETRY_EXC_ERR);
  EXPECT_EQ(perform(add, {10}), IBV_WC_SUCCESS);
  EXPECT_EQ(first_word(remote_), 11);
}

TEST_F(Mirror, AWriteThatHasFailedCannotLandAfterItsSuccessor) {
  ASSERT_EQ(perform(write_to(remote_, 1)), IBV_WC_SUCCESS);
  sim::set_link(kNear, false);
  ASSERT_EQ(perform(write_to(remote_, 2)), IBV_WC_RETRY_EXC_ERR);
  ASSERT_EQ(perform(write_to(remote_, 3)), IBV_WC_SUCCESS);
  sim::set_link(kNear, true);
  check_payload(remote_.bytes(), 3);
}

TEST_F(Mirror, TheStandbyChecksWhatTheFirstDeviceDid) {
  const Buffer read_only(machines_.far.pd(), kLong, IBV_ACCESS_REMOTE_READ);
  const Buffer local_only(machines_.far.pd(), kLong, IBV_ACCESS_LOCAL_WRITE);
  const Pd other_pd = make_pd(machines_.far.context());
  const Buffer foreign(other_pd.get(), kLong);
  move();
  for (const Buffer* memory : {&read_only, &local_only, &foreign}) {
    EXPECT_EQ(perform(write_to(*memory, 1)), IBV_WC_REM_ACCESS_ERR);
    EXPECT_TRUE(is_untouched(*memory));
  }
  Send past_the_end = write_to(remote_, 2);
  ++past_the_end.remote_address;
  EXPECT_EQ(perform(past_the_end), IBV_WC_REM_ACCESS_ERR);
  Send wrong_key = write_to(remote_, 3);
  wrong_key.rkey ^= 1;
  EXPECT_EQ(perform(wrong_key), IBV_WC_REM_ACCESS_ERR);
  EXPECT_TRUE(is_untouched(remote_));
  EXPECT_EQ(perform(remote_access(4, IBV_WR_RDMA_READ, local_.sge(), read_only)), IBV_WC_SUCCESS);
}

TEST_F(Mirror, DeregistrationEndsAccessAndUnpins) {
  move();
  ASSERT_EQ(perform(write_to(remote_, 1)), IBV_WC_SUCCESS);
  const Send again = write_to(remote_, 2);
  const int64_t regions = sim::usage(kFarStandby).mrs;
  remote_.deregister();
  EXPECT_EQ(sim::usage(kFarStandby).mrs, regions - 1);
  EXPECT_EQ(perform(again), IBV_WC_REM_ACCESS_ERR);
  check_payload(remote_.bytes(), 1);
}

TEST_F(Mirror, AKeyThatIsGivenOutAgainNamesItsNewRegion) {
  move();
  ASSERT_EQ(perform(write_to(remote_, 1)), IBV_WC_SUCCESS);
  const uint32_t key = remote_.rkey();
  remote_.deregister();
  std::optional<Buffer> successor;
  for (int tries = 0; tries < 1000 && (!successor || successor->rkey() != key); ++tries)
    successor.emplace(machines_.far.pd(), kLong);
  ASSERT_EQ(successor->rkey(), key);
  machines_.deliver(target_, initiator_);
  EXPECT_EQ(perform(write_to(*successor, 2)), IBV_WC_SUCCESS);
  check_payload(successor->bytes(), 2);
}

TEST_F(Mirror, ARegionThatLosesItsRightsLosesThemOnTheStandby) {
  move();
  ASSERT_EQ(perform(write_to(remote_, 1)), IBV_WC_SUCCESS);
  ASSERT_EQ(ibv_rereg_mr(remote_.mr(), IBV_REREG_MR_CHANGE_ACCESS, nullptr, nullptr, 0,
                         IBV_ACCESS_REMOTE_READ),
            0);
  EXPECT_EQ(perform(write_to(remote_, 2)), IBV_WC_REM_ACCESS_ERR);
  check_payload(remote_.bytes(), 1);
}

TEST_F(Mirror, RegionsWithAnIovaOrInADmabufAreServed) {
  const Buffer shifted(machines_.far.pd(), kLong, kAllAccess, 1 << 20);
  const int file = memfd_create("dmabuf", 0);
  ASSERT_EQ(ftruncate(file, 2 * kLong), 0);
  const Mr dmabuf(ibv_reg_dmabuf_mr(machines_.far.pd(), kLong, kLong, 0, file, kAllAccess));
  close(file);
  ASSERT_TRUE(dmabuf);
  move();
  ASSERT_EQ(perform(write_to(shifted, 1)), IBV_WC_SUCCESS);
  check_payload(shifted.bytes(), 1);

  Send request{.sge = local_.sge(), .opcode = IBV_WR_RDMA_WRITE, .rkey = dmabuf->rkey};
  ASSERT_EQ(perform(request), IBV_WC_SUCCESS);
  std::ranges::fill(local_.bytes(), 0);
  request.opcode = IBV_WR_RDMA_READ;
  ASSERT_EQ(perform(request), IBV_WC_SUCCESS);
  check_payload(local_.bytes(), 1);
}

TEST_F(Mirror, InlineDataGoesByRendezvousBehindALongMessage) {
  move();
  initiator_.send(target_.address(), 1, kLong);
  initiator_.send(target_.address(), 2, kShort, {.flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE});
  EXPECT_EQ(outcome(), IBV_WC_SUCCESS);
  EXPECT_EQ(outcome(), IBV_WC_SUCCESS);
  target_.expect(1, kLong);
  target_.expect(2, kShort);
}

TEST_F(Mirror, MemoryThatCannotBePinnedTwiceFailsOnlyItsOwnRequest) {
  const CapturedLog log;
  const Buffer large(machines_.near.pd(), 1 << 20);
  move();
  ASSERT_EQ(perform(write_to(remote_, 1)), IBV_WC_SUCCESS);
  sim::set_locked_memory_limit(sim::usage().pinned_bytes + large.size() / 2);
  EXPECT_EQ(perform(remote_access(2, IBV_WR_RDMA_WRITE, large.sge(0, kLong), remote_)),
            IBV_WC_LOC_QP_OP_ERR);
  EXPECT_EQ(log.count("sim2: this standby cannot register 1048576 bytes"), 1);
  EXPECT_EQ(perform(write_to(remote_, 3)), IBV_WC_SUCCESS);
}

}  // namespace
}  // namespace verbshim::test
