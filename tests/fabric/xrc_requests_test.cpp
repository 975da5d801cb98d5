// Requests from one XRC send queue pair to SRQs in two contexts, through one receive queue pair.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <optional>

#include "tests/fabric/xrc_endpoint.h"

namespace verbshim::test {
namespace {

class XrcRequests : public testing::Test {
 protected:
  explicit XrcRequests(uint64_t send_ops = 0) : sender_(near_, {}, send_ops) { reconnect(); }

  void reconnect(LinkSpec link = {}) {
    link.gid_index = gid_index();
    set_state(sender_.qp(), IBV_QPS_RESET);
    set_state(receiver_.get(), IBV_QPS_RESET);
    connect_pair(sender_.qp(), receiver_.get(), link);
  }

  // As on RC: the sender fails, what follows is flushed, and none of it arrives.
  void expect_fatal(uint32_t srq_number, const Send& request, ibv_wc_status status) {
    sender_.post(srq_number, request);
    sender_.send(first_.number(), request.id + 1, kShort);
    EXPECT_EQ(sender_.outbox().outcome(request.id), status);
    EXPECT_EQ(sender_.outbox().outcome(request.id + 1), IBV_WC_WR_FLUSH_ERR);
    EXPECT_EQ(state_of(sender_.qp()), IBV_QPS_ERR);
    EXPECT_TRUE(stays_empty(first_.inbox().cq()));
  }

  Send message(uint64_t seed, size_t length = kShort) {
    return {.id = seed, .sge = sender_.outbox().compose(seed, length)};
  }

  DomainFile file_;
  Node near_{Site::near};
  Node far_{Site::far};
  Node far_neighbour_{Site::far};
  Domain domain_ = shared_domain(far_, file_);
  Domain neighbours_domain_ = shared_domain(far_neighbour_, file_);
  XrcTarget first_{far_, domain_.get()};
  XrcTarget second_{far_neighbour_, neighbours_domain_.get()};
  Buffer local_{near_.pd(), kLong};
  Buffer first_memory_{first_.pd(), kLong};
  Buffer second_memory_{second_.pd(), kLong};
  Qp receiver_ = make_receiver(domain_.get());
  XrcSender sender_;
};

class XrcOperations : public XrcRequests, public testing::WithParamInterface<uint64_t> {
 protected:
  XrcOperations() : XrcRequests(GetParam() & (has_atomics() ? kAllOps : kRdmaOps)) {}

  static bool has_atomics() { return Device().attributes().atomic_cap != IBV_ATOMIC_NONE; }
};

INSTANTIATE_TEST_SUITE_P(By, XrcOperations, testing::Values(0, kAllOps), [](const auto& instance) {
  return instance.param == 0 ? "PostSend" : "QpEx";
});

TEST_P(XrcOperations, MessagesReachTheSrqTheyName) {
  constexpr std::array<size_t, 9> kLengths{0, 1, 8192, 8193, kLong, 5, kLong, 64, 0};
  const auto target_of = [this](size_t i) { return i % 3 == 1 ? &second_ : &first_; };
  for (size_t i = 0; i != kLengths.size(); ++i) {
    sender_.send(target_of(i)->number(), i, kLengths[i],
                 {.opcode = i % 2 == 0 ? IBV_WR_SEND : IBV_WR_SEND_WITH_IMM, .immediate = 9});
  }
  for (size_t i = 0; i != kLengths.size(); ++i) {
    const ibv_wc wc = target_of(i)->expect(i, kLengths[i]);
    EXPECT_EQ(wc.opcode, IBV_WC_RECV);
    EXPECT_EQ(wc.qp_num, receiver_->qp_num);
    EXPECT_EQ((wc.wc_flags & IBV_WC_WITH_IMM) != 0 && wc.imm_data == 9, i % 2 == 1);
    const ibv_wc sent = next_success(sender_.outbox().cq());
    EXPECT_EQ(sent.wr_id, i);
    EXPECT_EQ(sent.qp_num, sender_.qp()->qp_num);
  }
}

TEST_P(XrcOperations, RdmaAndAtomicsUseTheMemoryOfTheSrqTheyName) {
  for (const auto& [target, memory] :
       {std::pair(&first_, &first_memory_), std::pair(&second_, &second_memory_)}) {
    const auto run = [&, number = target->number(), remote = memory](
                         ibv_wr_opcode opcode, size_t length, const Operands& operands) {
      Send request = remote_access(1, opcode, local_.sge(0, length), *remote);
      request.immediate = 77;
      sender_.post(number, request, operands);
      return next_success(sender_.outbox().cq()).opcode;
    };
    if (has_atomics()) {
      EXPECT_EQ(run(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, {5}), IBV_WC_FETCH_ADD);
      EXPECT_EQ(run(IBV_WR_ATOMIC_CMP_AND_SWP, 8, {5, 9}), IBV_WC_COMP_SWAP);
      EXPECT_EQ(first_word(local_), 5U);
      EXPECT_EQ(first_word(*memory), 9U);
    }

    fill_payload(local_.bytes(), 1);
    EXPECT_EQ(run(IBV_WR_RDMA_WRITE, kLong, {}), IBV_WC_RDMA_WRITE);
    check_payload(memory->bytes(), 1);
    fill_payload(memory->bytes(), 2);
    EXPECT_EQ(run(IBV_WR_RDMA_READ, kLong, {}), IBV_WC_RDMA_READ);
    check_payload(local_.bytes(), 2);

    fill_payload(local_.bytes(), 3);
    EXPECT_EQ(run(IBV_WR_RDMA_WRITE_WITH_IMM, kLong, {}), IBV_WC_RDMA_WRITE);
    const ibv_wc wc = next_success(target->inbox().cq());
    check_payload(memory->bytes(), 3);
    EXPECT_EQ(wc.opcode, IBV_WC_RECV_RDMA_WITH_IMM);
    EXPECT_EQ(wc.wr_id, 0U);
    EXPECT_EQ(wc.imm_data, 77U);
    EXPECT_EQ(wc.byte_len, kLong);
    EXPECT_EQ(wc.qp_num, receiver_->qp_num);
  }
}

TEST_F(XrcRequests, InlineAndUnsignalledRequestsWork) {
  std::array<uint8_t, 64> bytes{};
  const ibv_sge unregistered{reinterpret_cast<uintptr_t>(bytes.data()), bytes.size(), 0};
  fill_payload(bytes, 1);
  sender_.post(first_.number(), {.id = 1, .sge = unregistered, .flags = IBV_SEND_INLINE});
  fill_payload(bytes, 2);
  Send write = remote_access(2, IBV_WR_RDMA_WRITE, unregistered, second_memory_);
  write.flags = IBV_SEND_INLINE;
  sender_.post(second_.number(), write);
  bytes.fill(0);
  sender_.deliver(second_, 3);
  first_.expect(1, bytes.size());
  check_payload(second_memory_.bytes(0, bytes.size()), 2);
}

TEST_F(XrcRequests, ARequestWaitsForAnEarlierOneToAnotherSrq) {
  sender_.deliver(second_, 0);
  XrcTarget empty(far_, domain_.get(), {}, false);
  for (const size_t length : {kShort, kLong}) {
    sender_.send(empty.number(), 1, length);
    sender_.send(second_.number(), 2, kShort);
    EXPECT_TRUE(stays_empty(second_.inbox().cq())) << length;
    empty.post_receives(1);
    second_.expect(2, kShort);
    const auto earlier = try_completion(empty.inbox().cq());
    ASSERT_TRUE(earlier);
    empty.inbox().verify(*earlier, 1, length);
    sender_.outbox().confirm(1, 2);
  }
}

TEST_F(XrcRequests, AMessageFindsAnEarlierWriteToAnotherSrqDone) {
  for (uint64_t id = 0; id != 8; id += 2) {
    fill_payload(local_.bytes(), id);
    sender_.post(first_.number(),
                 remote_access(id, IBV_WR_RDMA_WRITE, local_.sge(), first_memory_));
    sender_.send(second_.number(), id + 1, 1);
    second_.expect(id + 1, 1);
    check_payload(first_memory_.bytes(), id);
    sender_.outbox().confirm(id, 2);
  }
}

TEST_F(XrcRequests, SeveralSendersShareAnSrq) {
  const Qp other_receiver = make_receiver(neighbours_domain_.get());
  XrcSender other(near_);
  connect_pair(other.qp(), other_receiver.get());
  for (const size_t length : {kShort, kLong, kShort}) {
    EXPECT_EQ(sender_.deliver(first_, 1, length).qp_num, receiver_->qp_num);
    EXPECT_EQ(other.deliver(first_, 2, length).qp_num, other_receiver->qp_num);
  }
}

TEST_F(XrcRequests, AKeyOfAnotherSrqsProtectionDomainIsFatalAtBothEnds) {
  const XrcTarget sibling(far_, domain_.get());
  fill_payload(local_.bytes(), 1);
  expect_fatal(sibling.number(), remote_access(1, IBV_WR_RDMA_WRITE, local_.sge(), first_memory_),
               IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(std::ranges::count(first_memory_.bytes(), 0), kLong);
  const ibv_async_event event = next_async_event(far_.context());
  EXPECT_EQ(event.event_type, IBV_EVENT_QP_ACCESS_ERR);
  EXPECT_EQ(event.element.qp, receiver_.get());
  EXPECT_EQ(state_of(receiver_.get()), IBV_QPS_ERR);
  reconnect();
  sender_.deliver(first_, 3);
}

TEST_F(XrcRequests, TheReceiveQueuePairsAccessFlagsApply) {
  reconnect({.access = IBV_ACCESS_REMOTE_READ});
  const Send read = remote_access(1, IBV_WR_RDMA_READ, local_.sge(), second_memory_);
  EXPECT_EQ(sender_.perform(second_.number(), read), IBV_WC_SUCCESS);
  fill_payload(local_.bytes(), 2);
  expect_fatal(second_.number(), remote_access(2, IBV_WR_RDMA_WRITE, local_.sge(), second_memory_),
               IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(std::ranges::count(second_memory_.bytes(), 0), kLong);
}

TEST_F(XrcRequests, AnSrqOutsideTheDomainIsRefused) {
  const Domain other_domain = private_domain(far_);
  XrcTarget outsider(far_, other_domain.get());
  expect_fatal(outsider.number(), message(1), IBV_WC_REM_INV_REQ_ERR);
  EXPECT_TRUE(stays_empty(outsider.inbox().cq()));
}

TEST_F(XrcRequests, AnSrqThatIsGoneIsRefused) {
  std::optional<XrcTarget> doomed(std::in_place, far_neighbour_, neighbours_domain_.get());
  const uint32_t number = doomed->number();
  sender_.deliver(*doomed, 0);
  doomed.reset();
  expect_fatal(number, message(1), IBV_WC_REM_INV_REQ_ERR);
}

TEST_F(XrcRequests, AMessageTooLongIsFatalAndLeavesTheSrqUsable) {
  XrcTarget narrow(far_, domain_.get(), {.capacity = kShort - 1});
  for (const size_t length : {kShort, kLong}) {
    expect_fatal(narrow.number(), message(1, length), IBV_WC_REM_INV_REQ_ERR);
    const ibv_wc wc = next_completion(narrow.inbox().cq());
    EXPECT_EQ(wc.status, IBV_WC_LOC_LEN_ERR);
    EXPECT_EQ(wc.qp_num, receiver_->qp_num);
    EXPECT_EQ(state_of(receiver_.get()), IBV_QPS_ERR);
    reconnect();
  }
  sender_.deliver(narrow, 3, kShort - 1);
}

TEST_F(XrcRequests, ABadLocalKeyIsFatal) {
  Send request = message(1);
  request.sge.lkey ^= 0x5a5a00;
  expect_fatal(second_.number(), request, IBV_WC_LOC_PROT_ERR);
}

TEST_F(XrcRequests, AnEmptySrqExhaustsAFiniteRnrRetry) {
  const XrcTarget empty(far_, domain_.get(), {}, false);
  reconnect({.rnr_retry = 1});
  expect_fatal(empty.number(), message(1), IBV_WC_RNR_RETRY_EXC_ERR);
}

TEST_F(XrcRequests, AReceiveQueuePairThatFailedOrIsGoneTakesNothing) {
  const LinkSpec impatient{.timeout = 14, .retry_count = 1};
  sender_.deliver(second_, 0);
  reconnect(impatient);
  set_state(receiver_.get(), IBV_QPS_ERR);
  expect_fatal(second_.number(), message(1), IBV_WC_RETRY_EXC_ERR);
  reconnect(impatient);
  receiver_.reset();
  expect_fatal(second_.number(), message(3), IBV_WC_RETRY_EXC_ERR);
  EXPECT_TRUE(stays_empty(second_.inbox().cq()));
}

TEST_F(XrcRequests, OnlyTheConnectedSenderIsServed) {
  XrcSender stranger(near_);
  connect(stranger.qp(), address_of(receiver_.get()), {.timeout = 14, .retry_count = 1});
  stranger.send(first_.number(), 1, kShort);
  EXPECT_EQ(stranger.outbox().outcome(1), IBV_WC_RETRY_EXC_ERR);
  sender_.deliver(first_, 2);
}

TEST_F(XrcRequests, ARequestWaitsForTheReceiveQueuePairToBeReady) {
  set_state(receiver_.get(), IBV_QPS_RESET);
  sender_.send(first_.number(), 1, kShort);
  EXPECT_TRUE(stays_empty(first_.inbox().cq()));
  connect(receiver_.get(), address_of(sender_.qp()));
  first_.expect(1, kShort);
  sender_.outbox().confirm(1);
}

TEST_F(XrcRequests, AnSrqWakesItsChannelAndReportsItsLimit) {
  const Channel channel = far_neighbour_.make_channel();
  XrcTarget target(far_neighbour_, neighbours_domain_.get(), {.channel = channel.get()}, false);
  target.post_receives(3);
  ibv_srq_attr attr{.max_wr = 0, .max_sge = 0, .srq_limit = 2};
  ASSERT_EQ(ibv_modify_srq(target.srq(), &attr, IBV_SRQ_LIMIT), 0);
  for (const size_t length : {kShort, kLong}) {
    EXPECT_FALSE(try_async_event(far_neighbour_.context()));
    ASSERT_EQ(ibv_req_notify_cq(target.inbox().cq(), 0), 0);
    sender_.send(target.number(), 1, length);
    EXPECT_EQ(next_cq_event(channel.get()), target.inbox().cq());
    target.inbox().verify(next_completion(target.inbox().cq()), 1, length);
  }
  const ibv_async_event event = next_async_event(far_neighbour_.context());
  EXPECT_EQ(event.event_type, IBV_EVENT_SRQ_LIMIT_REACHED);
  EXPECT_EQ(event.element.srq, target.srq());
}

}  // namespace
}  // namespace verbshim::test
