// An SRQ's attributes and limits, and what happens to calls and messages that break them.

#include <gtest/gtest.h>

#include "tests/verbs/rig.h"

namespace verbshim::test {
namespace {

// 0 if the SRQ can be made.
int creation_error(const Device& device, uint32_t max_wr, uint32_t max_sge) {
  ibv_srq_init_attr init{.srq_context = nullptr, .attr = {max_wr, max_sge, 0}};
  errno = 0;
  const Srq srq(ibv_create_srq(device.pd(), &init));
  return srq ? 0 : errno;
}

TEST(SrqAttributes, DeviceReportsLimitsThatHold) {
  const Device device;
  const ibv_device_attr limits = device.attributes();
  ASSERT_TRUE(limits.max_srq > 0 && limits.max_srq_wr >= 4096 && limits.max_srq_sge >= 4);
  EXPECT_NE(limits.device_cap_flags & IBV_DEVICE_SRQ_RESIZE, 0U);
  ibv_device_attr_ex extended{};
  check(ibv_query_device_ex(device.context(), nullptr, &extended), "ibv_query_device_ex");
  EXPECT_EQ(extended.orig_attr.max_srq_wr, limits.max_srq_wr);

  EXPECT_EQ(creation_error(device, limits.max_srq_wr, 1), 0);
  EXPECT_EQ(creation_error(device, 1, limits.max_srq_sge), 0);
  EXPECT_EQ(creation_error(device, limits.max_srq_wr + 1, 1), EINVAL);
  EXPECT_EQ(creation_error(device, 1, limits.max_srq_sge + 1), EINVAL);
  EXPECT_EQ(creation_error(device, 0, 1), EINVAL);
}

TEST(SrqAttributes, CreationReportsWhatQueryDoes) {
  Rig rig;
  ibv_srq_init_attr init{.srq_context = &rig, .attr = {100, 0, 0}};
  rig.srq.reset(check(ibv_create_srq(rig.device.pd(), &init), "ibv_create_srq"));
  EXPECT_TRUE(rig.srq->srq_context == &rig && rig.srq->pd == rig.device.pd() &&
              rig.srq->context == rig.device.context());
  const ibv_srq_attr attr = rig.query();
  EXPECT_TRUE(attr.max_wr >= 100 && attr.max_wr == init.attr.max_wr);
  EXPECT_TRUE(attr.max_sge >= 1 && attr.max_sge == init.attr.max_sge && attr.srq_limit == 0);
}

TEST(SrqAttributes, ExtendedCreationMakesBasicQueuesOnly) {
  Rig rig;
  ibv_srq_init_attr_ex init{};
  init.srq_context = &rig;
  init.attr = {10, 2, 0};
  init.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD;
  init.srq_type = IBV_SRQT_BASIC;
  init.pd = rig.device.pd();
  rig.srq.reset(check(ibv_create_srq_ex(rig.device.context(), &init), "ibv_create_srq_ex"));
  EXPECT_TRUE(rig.srq->srq_context == &rig && rig.query().max_wr == init.attr.max_wr);
  rig.exchange(rig.link());

  init.comp_mask |= IBV_SRQ_INIT_ATTR_CQ | IBV_SRQ_INIT_ATTR_TM;
  init.srq_type = IBV_SRQT_TM;
  init.cq = rig.cq.get();
  init.tm_cap = {.max_num_tags = 8, .max_ops = 8};
  EXPECT_FALSE(Srq(ibv_create_srq_ex(rig.device.context(), &init)));
}

TEST(SrqAttributes, MemberShowsTheProgramsObjectsAndNoReceiveQueue) {
  Rig rig;
  const Cq recv_cq = rig.device.make_cq();
  ibv_qp_init_attr asked =
      init_attr({.send_cq = rig.cq.get(), .recv_cq = recv_cq.get(), .srq = rig.srq.get()});
  asked.qp_context = &rig;
  asked.cap.max_recv_wr = asked.cap.max_recv_sge = 1U << 30;  // Ignored with an SRQ.
  const Qp qp(check(ibv_create_qp(rig.device.pd(), &asked), "ibv_create_qp"));
  EXPECT_TRUE(qp->srq == rig.srq.get() && qp->recv_cq == recv_cq.get() &&
              qp->send_cq == rig.cq.get());
  EXPECT_TRUE(qp->pd == rig.device.pd() && qp->context == rig.device.context() &&
              qp->qp_context == &rig && qp->qp_type == IBV_QPT_RC && qp->state == IBV_QPS_RESET);

  connect(qp.get(), address_of(qp.get()));
  ibv_qp_attr attr{};
  ibv_qp_init_attr init{};
  check(ibv_query_qp(qp.get(), &attr, IBV_QP_STATE | IBV_QP_CAP | IBV_QP_DEST_QPN, &init), "query");
  EXPECT_TRUE(qp->state == IBV_QPS_RTS && attr.qp_state == IBV_QPS_RTS &&
              attr.dest_qp_num == qp->qp_num);
  EXPECT_TRUE(init.srq == rig.srq.get() && init.recv_cq == recv_cq.get() &&
              init.send_cq == rig.cq.get() && init.qp_context == &rig);
  EXPECT_EQ(init.cap.max_send_wr, asked.cap.max_send_wr);
  if (testing_native_srq()) return;  // Soft-RoCE leaves the receive capacities uninitialised.
  EXPECT_EQ(init.cap.max_recv_wr + init.cap.max_recv_sge, 0U);
  EXPECT_EQ(attr.cap.max_recv_wr + attr.cap.max_recv_sge, 0U);
}

TEST(SrqResize, KeepsEntriesInOrder) {
  Rig rig({.depth = 7});
  const auto links = rig.links(2);
  for (int i = 0; i < 5; ++i) rig.exchange(links[0]);  // The ring now wraps.
  auto entries = rig.post_many(7, 100);
  ASSERT_EQ(rig.resize(40), 0);
  EXPECT_GE(rig.query().max_wr, 40U);
  for (const Entry& entry : rig.post_many(33, 100)) entries.push_back(entry);
  for (size_t i = 0; i < entries.size(); ++i) {
    rig.receive(entries[i], rig.send(links[i % 2], 60));
    if (i == 36) check(rig.resize(3), "shrinking");
  }
  EXPECT_LT(rig.query().max_wr, 7U);
}

TEST(SrqResize, DeepensMembersThatCannotRetry) {
  Rig rig({.depth = 3});
  const Link link = rig.link(IBV_QPT_UD);
  ASSERT_EQ(rig.resize(63), 0);
  const auto entries = rig.post_many(60, 100);
  std::vector<Message> messages(entries.size());
  for (Message& message : messages) message = rig.start_send(link, 50);
  for (size_t i = 0; i < entries.size(); ++i) rig.receive(entries[i], messages[i]);
}

TEST(SrqResize, RefusesBadValuesAndChangesNothing) {
  Rig rig({.depth = 31});
  rig.post_many(10, 100);
  EXPECT_EQ(rig.resize(0), EINVAL);
  EXPECT_EQ(rig.resize(7), EINVAL);
  EXPECT_EQ(rig.resize(rig.device.attributes().max_srq_wr + 1), EINVAL);
  const uint32_t capacity = rig.query().max_wr;
  EXPECT_EQ(rig.set_limit(capacity + 1), EINVAL);
  ibv_srq_attr both{.max_wr = 100, .max_sge = 0, .srq_limit = 5000};
  EXPECT_EQ(ibv_modify_srq(rig.srq.get(), &both, IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT), EINVAL);
  EXPECT_TRUE(rig.query().max_wr == capacity && rig.query().srq_limit == 0);
}

TEST(SrqCalls, PostStopsWhereTheQueueIsFull) {
  Rig rig({.depth = 5});
  const Link link = rig.link();
  const uint32_t capacity = rig.query().max_wr;
  std::vector<Entry> entries;
  std::vector<std::vector<ibv_sge>> lists;
  for (uint32_t i = 0; i < capacity + 2; ++i) {
    entries.push_back(rig.inbox.take(100));
    lists.push_back({entries.back().sge});
  }
  auto requests = chain_requests(lists, entries[0].id);
  ibv_recv_wr* bad = nullptr;
  EXPECT_EQ(ibv_post_srq_recv(rig.srq.get(), requests.data(), &bad), ENOMEM);
  EXPECT_EQ(bad, &requests[capacity]);
  for (uint32_t i = 0; i < capacity; ++i) rig.receive(entries[i], rig.send(link, 100));
  rig.exchange(link);
}

TEST(SrqCalls, ArrivalFreesASlotBeforeItIsPolled) {
  Rig rig({.depth = 3});
  const Link link = rig.link();
  const auto entries = rig.post_many(rig.query().max_wr, 100);
  const Message message = rig.send(link, 100);
  rig.post(100);
  rig.receive(entries[0], message);
}

TEST(SrqCalls, PostStopsAtTooManySges) {
  Rig rig({.sges = 2});
  const Link link = rig.link();
  const Entry entry = rig.inbox.take(100);
  std::vector<ibv_sge> lists[] = {
      {entry.sge}, std::vector<ibv_sge>(rig.query().max_sge + 1, entry.sge), {entry.sge}};
  auto requests = chain_requests(lists, entry.id);
  ibv_recv_wr* bad = nullptr;
  EXPECT_EQ(ibv_post_srq_recv(rig.srq.get(), requests.data(), &bad), EINVAL);
  EXPECT_EQ(bad, &requests[1]);
  rig.receive(entry, rig.send(link, 100));
  rig.exchange(link);
}

TEST(SrqCalls, MemberRefusesItsOwnReceives) {
  Rig rig;
  const Link link = rig.link();
  std::vector<ibv_sge> lists[] = {{rig.inbox.take(100).sge}};
  auto requests = chain_requests(lists, 1);
  ibv_recv_wr* bad = nullptr;
  EXPECT_EQ(ibv_post_recv(link.member.get(), requests.data(), &bad), EINVAL);
  EXPECT_EQ(bad, spec_or_soft_roce<ibv_recv_wr*>(requests.data(), nullptr));
  rig.exchange(link);
}

TEST(SrqCalls, ObjectsInUseOutliveAttemptsToDestroyThem) {
  Rig rig;
  const Cq send_cq = rig.device.make_cq();
  Link link =
      rig.link_to({.send_cq = send_cq.get(), .recv_cq = rig.cq.get(), .srq = rig.srq.get()});
  ASSERT_EQ(ibv_destroy_srq(rig.srq.get()), EBUSY);
  ASSERT_EQ(ibv_destroy_cq(rig.cq.get()), EBUSY);
  ASSERT_EQ(ibv_destroy_cq(send_cq.get()), EBUSY);
  rig.exchange(link);

  rig.post(100);
  link = {};
  EXPECT_EQ(ibv_destroy_cq(rig.cq.release()), 0);
  EXPECT_EQ(ibv_destroy_comp_channel(rig.channel.release()), 0);
  rig.inbox.buffer().deregister();
  ASSERT_EQ(ibv_dealloc_pd(rig.device.pd()), EBUSY);
  EXPECT_EQ(ibv_destroy_srq(rig.srq.release()), 0);
}

TEST(SrqCalls, UnusedQueueHoldsItsDomainUntilDestroyed) {
  const Device device;
  Pd pd = make_pd(device.context());
  ibv_srq_init_attr init{.srq_context = nullptr, .attr = {4, 1, 0}};
  Srq srq(check(ibv_create_srq(pd.get(), &init), "ibv_create_srq"));
  ASSERT_EQ(ibv_dealloc_pd(pd.get()), EBUSY);
  srq.reset();
  EXPECT_EQ(ibv_dealloc_pd(pd.release()), 0);
}

class SrqBadEntry : public testing::TestWithParam<ibv_qp_type> {
 protected:
  // Sends into `entry`, posted already, and checks that it alone is lost, with the member's life
  // if `fatal`.
  void expect_failure(const Entry& entry, uint32_t length, ibv_wc_status status, bool fatal) {
    const Entry next = rig.post(400);
    rig.start_send(victim, length);
    next_completion(rig.peer_cq.get());
    const ibv_wc wc = next_completion(rig.cq.get());
    EXPECT_EQ(wc.status, status);
    EXPECT_TRUE(wc.wr_id == entry.id && wc.qp_num == victim.member->qp_num);
    if (fatal) rig.expect_event(IBV_EVENT_QP_LAST_WQE_REACHED, victim.member.get());
    EXPECT_EQ(state_of(victim.member.get()), fatal ? IBV_QPS_ERR : IBV_QPS_RTS);
    rig.receive(next, rig.send(bystander, 200));
    if (fatal) rig.renew(victim);
    rig.exchange(victim);
  }

  void expect_protection_error(const Entry& entry) {
    expect_failure(entry, 100, spec_or_soft_roce(IBV_WC_LOC_PROT_ERR, IBV_WC_LOC_QP_OP_ERR), true);
  }

  void expect_refusal(const Entry& entry) {
    post_recv(rig.srq.get(), entry.id, entry.sge);
    expect_protection_error(entry);
    Arena::check_guards(entry, 0);
  }

  Rig rig;
  Link victim = rig.link(GetParam());
  const Link bystander = rig.link(GetParam());
};

INSTANTIATE_TEST_SUITE_P(, SrqBadEntry, testing::Values(IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD),
                         [](const auto& test) { return type_name(test.param); });

TEST_P(SrqBadEntry, OneByteTooShort) {
  const bool datagram = GetParam() == IBV_QPT_UD;
  const Entry entry = rig.post(header_size(GetParam()) + 199);
  const auto soft_roce = datagram ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_LOC_QP_OP_ERR;
  expect_failure(entry, 200, spec_or_soft_roce(IBV_WC_LOC_LEN_ERR, soft_roce), !datagram);
  Arena::check_guards(entry, entry.bytes.size());
}

TEST_P(SrqBadEntry, UnknownKey) {
  Entry entry = rig.inbox.take(200);
  entry.sge.lkey ^= 0x40'0000;
  expect_refusal(entry);
}

TEST_P(SrqBadEntry, RegionOfAnotherDomain) {
  const Pd pd = make_pd(rig.device.context());
  expect_refusal(Arena(Buffer(pd.get(), 4096)).take(200));
}

TEST_P(SrqBadEntry, ReadOnlyRegion) {
  expect_refusal(Arena(Buffer(rig.device.pd(), 4096, 0)).take(200));
}

TEST_P(SrqBadEntry, RangeBeyondEitherEndOfItsRegion) {
  for (const size_t start : {0, 1}) {
    Entry entry = rig.inbox.take(200);
    const size_t length = start == 0 ? header_size(GetParam()) + 99 : 199;
    const Mr part(check(
        ibv_reg_mr(rig.device.pd(), &entry.bytes[start], length, IBV_ACCESS_LOCAL_WRITE), "reg"));
    entry.sge.lkey = part->lkey;
    post_recv(rig.srq.get(), entry.id, entry.sge);
    expect_protection_error(entry);
    Arena::check_guards(entry, start == 0 ? length : 0);
  }
}

TEST_P(SrqBadEntry, RangeThatWrapsAround) {
  Entry entry = rig.inbox.take(200);
  entry.sge.addr = ~uint64_t{0} - 20;
  expect_refusal(entry);
}

TEST_P(SrqBadEntry, RegionDeregisteredAfterThePost) {
  Arena memory(Buffer(rig.device.pd(), 4096));
  const Entry first = memory.take(200);
  post_recv(rig.srq.get(), first.id, first.sge);
  rig.receive(first, rig.send(victim, 100));
  const Entry entry = memory.take(200);
  post_recv(rig.srq.get(), entry.id, entry.sge);
  memory.buffer().deregister();
  expect_protection_error(entry);
  Arena::check_guards(entry, 0);
}

TEST(SrqFailure, MessagesBehindAFailedOneTakeNoEntry) {
  Rig rig;
  const auto links = rig.links(2, IBV_QPT_RC, LinkSpec{.timeout = 12, .retry_count = 1});
  const Entry small = rig.post(10);
  const auto entries = rig.post_many(4, 100);
  for (int i = 0; i < 4; ++i) rig.start_send(links[0], 50);
  for (int i = 0; i < 4; ++i) next_completion(rig.peer_cq.get());
  const ibv_wc wc = next_completion(rig.cq.get());
  EXPECT_TRUE(wc.wr_id == small.id && wc.status != IBV_WC_SUCCESS);
  const Link healthy = rig.link();
  for (const Entry& entry : entries) rig.receive(entry, rig.send(healthy, 70));
}

TEST(SrqFailure, RegionMayGoOnceItsMessageHasArrived) {
  Rig rig;
  const Link link = rig.link();
  const Entry entry = rig.post(100);
  const Message message = rig.send(link, 100);
  rig.inbox.buffer().deregister();
  rig.receive(entry, message);
}

}  // namespace
}  // namespace verbshim::test
