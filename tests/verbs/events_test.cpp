// How a program learns of things: polling, completion events and asynchronous events.

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/epoll.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "tests/verbs/rig.h"

namespace verbshim::test {
namespace {

constexpr Send kSolicited{.flags = IBV_SEND_SIGNALED | IBV_SEND_SOLICITED};

void arm(ibv_cq* cq, bool solicited_only = false) {
  check(ibv_req_notify_cq(cq, solicited_only ? 1 : 0), "ibv_req_notify_cq");
}

// Makes the device itself raise an event for `qp`, and returns its type. Soft-RoCE has only the
// first of these events, and the simulated device only the second.
ibv_event_type provoke_event(ibv_qp* qp, ibv_qp* peer) {
  ibv_qp_attr attr{};
  attr.qp_state = IBV_QPS_SQD;
  attr.en_sqd_async_notify = 1;
  // On iWARP that state closes the connection.
  if (!is_iwarp(qp->context) &&
      ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY) == 0) {
    return IBV_EVENT_SQ_DRAINED;
  }
  const Buffer source(peer->pd, 8);
  post_send(peer, {.sge = source.sge(), .opcode = IBV_WR_RDMA_WRITE});
  next_completion(peer->send_cq);
  return IBV_EVENT_QP_ACCESS_ERR;
}

ibv_event_type provoke_event(const Link& link) {
  return provoke_event(link.member.get(), link.sender.get());
}

// The member uses a key that its peer never gave out. On iWARP only a read waits for the answer.
void fail_by_sending(Rig& rig, const Link& link) {
  post_send(link.member.get(),
            {.sge = rig.inbox.take(8).sge,
             .opcode = is_iwarp(rig.device.context()) ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE,
             .remote_address = rig.outbox.buffer().address(),
             .rkey = rig.outbox.buffer().rkey() ^ 0x40'0000});
}

TEST(SrqPolling, SharedCqKeepsEveryBitOfEachId) {
  Rig rig;
  const Link member = rig.link();
  const Link plain = rig.link_to({});
  for (const uint64_t id : {uint64_t{0}, uint64_t{1}, uint64_t{1} << 63, ~uint64_t{0}, ~uint64_t{1},
                            reinterpret_cast<uintptr_t>(rig.srq.get())}) {
    Entry entry = rig.inbox.take(64);
    entry.id = id;
    post_recv(rig.srq.get(), id, entry.sge);
    arm(rig.cq.get());
    rig.receive(entry, rig.send(member, 64));
    post_recv(plain.member.get(), id, entry.sge);
    rig.receive(entry, rig.send(plain, 64));
    for (const Link* link : {&member, &plain}) {
      post_send(link->member.get(), {.id = id, .opcode = IBV_WR_RDMA_WRITE});
      const ibv_wc wc = next_success(rig.cq.get());
      EXPECT_TRUE(wc.wr_id == id && wc.opcode == IBV_WC_RDMA_WRITE &&
                  wc.qp_num == link->member->qp_num);
    }
  }
  rig.expect_quiet();
}

TEST(SrqPolling, ReturnsNoMoreThanAskedAndAllThatHasArrived) {
  Rig rig;
  const Link link = rig.link();
  const auto entries = rig.post_many(40, 64);
  std::vector<Message> messages(entries.size());
  for (Message& message : messages) message = rig.send(link, 64);
  std::vector<ibv_wc> wcs(64);
  ASSERT_EQ(ibv_poll_cq(rig.cq.get(), 0, wcs.data()), 0);
  ASSERT_EQ(ibv_poll_cq(rig.cq.get(), 3, wcs.data()), 3);
  // Programs take a short count to mean that the CQ is empty.
  ASSERT_EQ(ibv_poll_cq(rig.cq.get(), 61, &wcs[3]), 37);
  for (size_t i = 0; i < entries.size(); ++i) Rig::check_delivery(wcs[i], entries[i], messages[i]);
}

TEST(SrqPolling, CqHoldsAsManyCompletionsAsItSays) {
  Rig rig;
  rig.cq = rig.device.make_cq(7, rig.channel.get());
  const Link link = rig.link();
  const int sends = rig.cq->cqe - 1;
  const Entry entry = rig.post(64);
  arm(rig.cq.get(), true);
  for (int i = 0; i < sends; ++i) post_send(link.member.get(), {.opcode = IBV_WR_RDMA_WRITE});
  rig.send(link, 64, kSolicited);
  next_cq_event(rig.channel.get());
  sleep_ms(kQuietMs);
  int received = 0;
  for (int i = 0; i <= sends; ++i) received += next_success(rig.cq.get()).wr_id == entry.id ? 1 : 0;
  EXPECT_EQ(received, 1);
  rig.expect_quiet();
}

TEST(SrqPolling, OverrunCqRaisesItsError) {
  Rig rig;
  rig.cq = rig.device.make_cq(3);
  Link link = rig.link(rig.types({IBV_QPT_UC, IBV_QPT_RC}).front());
  rig.post_many(rig.cq->cqe + 8, 64);
  for (int i = 0; i < rig.cq->cqe + 8; ++i) rig.send(link, 8);
  rig.expect_event(IBV_EVENT_CQ_ERR, rig.cq.get());
  link = {};
  EXPECT_EQ(ibv_destroy_cq(rig.cq.release()), 0);
}

TEST(SrqPolling, ExtendedCqMergesReceivesWithTheDevicesCompletions) {
  Rig rig;
  const ExtendedCq cq(rig.device, rig.channel.get());
  const Link member = rig.link_to({.send_cq = cq.cq.get(), .srq = rig.srq.get()});
  const Link plain = rig.link_to({.send_cq = cq.cq.get()});
  EXPECT_TRUE(cq.poll(1).empty());

  const auto entries = rig.post_many(3, 100);
  const Entry own = rig.inbox.take(100);
  post_recv(plain.member.get(), own.id, own.sge);
  arm(cq.cq.get());
  const Message messages[] = {
      rig.send(member, 10), rig.send(member, 20),
      rig.send(member, 30, {.opcode = IBV_WR_SEND_WITH_IMM, .immediate = 7})};
  EXPECT_EQ(next_cq_event(rig.channel.get()), cq.cq.get());
  const Message direct = rig.send(plain, 40);

  // Soft-RoCE's provider in rdma-core 44 breaks its CQ when a batch runs into the end.
  auto wcs = cq.poll(1);
  for (const ibv_wc& wc : cq.poll(spec_or_soft_roce(10, 3))) wcs.push_back(wc);
  ASSERT_EQ(wcs.size(), 4U);
  std::stable_partition(wcs.begin(), wcs.end(),
                        [&](const ibv_wc& wc) { return wc.qp_num == member.member->qp_num; });
  for (size_t i = 0; i < 3; ++i) Rig::check_delivery(wcs[i], entries[i], messages[i]);
  Rig::check_delivery(wcs[3], own, direct);
  EXPECT_TRUE((wcs[2].wc_flags & IBV_WC_WITH_IMM) != 0 && wcs[2].imm_data == 7);
  EXPECT_TRUE(cq.poll(1).empty());

  const Entry last = rig.post(100);
  const Message message = rig.send(member, 50);
  Rig::check_delivery(next_completion(cq.cq.get()), last, message);
}

TEST(SrqArming, GivesOneEventEachTime) {
  Rig rig;
  rig.cq.reset(check(ibv_create_cq(rig.device.context(), 64, &rig, rig.channel.get(), 0), "cq"));
  const auto links = rig.links(2);
  for (int round = 0; round < 20; ++round) {
    const auto entries = rig.post_many(2, 64);
    arm(rig.cq.get());
    const Message first = rig.send(links[round % 2], 64);
    ibv_cq* cq = nullptr;
    void* cq_context = nullptr;
    ASSERT_TRUE(is_readable(rig.channel->fd, kPatienceMs));
    check(ibv_get_cq_event(rig.channel.get(), &cq, &cq_context), "ibv_get_cq_event");
    ibv_ack_cq_events(cq, 1);
    ASSERT_TRUE(cq == rig.cq.get() && cq_context == &rig);
    Rig::check_delivery(next_completion(cq, 0), entries[0], first);
    rig.receive(entries[1], rig.send(links[0], 64));
  }
  EXPECT_EQ(try_cq_event(rig.channel.get(), kQuietMs), nullptr);
  rig.expect_quiet();
}

TEST(SrqArming, HoldsFromBeforeTheFirstSrq) {
  Rig rig;
  rig.srq.reset();
  rig.cq = rig.device.make_cq(64, rig.channel.get());
  arm(rig.cq.get());
  rig.srq = rig.device.make_srq(8);
  const Link link = rig.link();
  const Entry entry = rig.post(64);
  EXPECT_EQ(try_cq_event(rig.channel.get(), kQuietMs), nullptr);
  const Message message = rig.send(link, 64);
  next_cq_event(rig.channel.get());
  rig.receive(entry, message);
}

TEST(SrqArming, FiresEvenIfTheCompletionIsPolledFirst) {
  Rig rig;
  const Link link = rig.link();
  arm(rig.cq.get());
  rig.exchange(link);
  EXPECT_EQ(next_cq_event(rig.channel.get()), rig.cq.get());
  rig.expect_quiet();
}

TEST(SrqArming, IgnoresCompletionsThatAreAlreadyThere) {
  Rig rig;
  const Link link = rig.link();
  const Entry entry = rig.post(64);
  const Message message = rig.send(link, 64);
  arm(rig.cq.get());
  EXPECT_EQ(try_cq_event(rig.channel.get(), kQuietMs), nullptr);
  rig.receive(entry, message);
}

TEST(SrqArming, SolicitedOnlyWaitsForASolicitedMessage) {
  Rig rig;
  const Link link = rig.link();
  const auto entries = rig.post_many(3, 64);
  arm(rig.cq.get(), true);
  const Message messages[] = {rig.send(link, 1), rig.send(link, 2)};
  EXPECT_EQ(try_cq_event(rig.channel.get(), kQuietMs), nullptr);
  const Message last = rig.send(link, 3, kSolicited);
  next_cq_event(rig.channel.get());
  rig.receive(entries[0], messages[0]);
  rig.receive(entries[1], messages[1]);
  rig.receive(entries[2], last);
}

TEST(SrqArming, SolicitedOnlyHoldsForAQueueThatJoinsLater) {
  Rig rig;
  const Srq earlier = rig.device.make_srq(1);
  const Link bystander = rig.link_to({.send_cq = rig.cq.get(), .srq = earlier.get()});
  // The second time, the queue has been idle with no member.
  for (int round = 0; round != 2; ++round) {
    arm(rig.cq.get(), true);
    const Link link = rig.link();
    const auto entries = rig.post_many(2, 64);
    const Message first = rig.send(link, 1);
    EXPECT_EQ(try_cq_event(rig.channel.get(), kQuietMs), nullptr) << "round " << round;
    const Message last = rig.send(link, 2, kSolicited);
    next_cq_event(rig.channel.get());
    rig.receive(entries[0], first);
    rig.receive(entries[1], last);
    arm(rig.cq.get());
    const Entry entry = rig.post(64);
    const Message any = rig.send(link, 3);
    next_cq_event(rig.channel.get());
    rig.receive(entry, any);
  }
}

TEST(SrqArming, EachCqOfAChannelWakesForItsOwnMembers) {
  Rig rig;
  const Cq second = rig.device.make_cq(64, rig.channel.get());
  const Link links[] = {rig.link(), rig.link_to({.send_cq = second.get(), .srq = rig.srq.get()})};
  arm(rig.cq.get());
  arm(second.get());
  for (const Link& link : links) {
    const Entry entry = rig.post(64);
    const Message message = rig.send(link, 64);
    ibv_cq* woken = next_cq_event(rig.channel.get());
    ASSERT_EQ(woken, link.member->recv_cq);
    Rig::check_delivery(next_completion(woken, 0), entry, message);
    EXPECT_EQ(try_cq_event(rig.channel.get(), kQuietMs), nullptr);
  }
}

TEST(SrqArming, WakesForAMessageThatWaitedForItsEntry) {
  Rig rig;
  const auto links = rig.links(2, IBV_QPT_RC, kPatientSender);
  rig.exchange(links[0]);
  arm(rig.cq.get());
  const Message message = rig.start_send(links[0], 64);
  EXPECT_EQ(try_cq_event(rig.channel.get(), kQuietMs), nullptr);
  const Entry entry = rig.post(64);
  next_cq_event(rig.channel.get());
  rig.receive(entry, message);
}

TEST(SrqLimit, FiresOnceWhenFewerEntriesRemain) {
  Rig rig;
  const auto links = rig.links(2);
  const auto entries = rig.post_many(6, 64);
  ASSERT_EQ(rig.set_limit(4), 0);
  for (size_t i = 0; i < 2; ++i) rig.receive(entries[i], rig.send(links[i], 8));
  rig.expect_quiet();
  EXPECT_EQ(rig.query().srq_limit, 4U);

  const Message third = rig.send(links[0], 8);
  rig.expect_event(IBV_EVENT_SRQ_LIMIT_REACHED, rig.srq.get());
  EXPECT_EQ(rig.query().srq_limit, 0U);
  rig.receive(entries[2], third);
  rig.receive(entries[3], rig.send(links[1], 8));
  rig.expect_quiet();
}

TEST(SrqLimit, SetAboveTheLevelFiresAtTheNextMessageUnlessCleared) {
  Rig rig;
  const Link link = rig.link();
  ASSERT_EQ(rig.set_limit(10), 0);
  rig.expect_quiet();
  rig.exchange(link);
  rig.expect_event(IBV_EVENT_SRQ_LIMIT_REACHED, rig.srq.get());
  ASSERT_EQ(rig.set_limit(10) + rig.set_limit(0), 0);
  rig.exchange(link);
  rig.expect_quiet();
}

TEST(SrqLastWqe, FollowsTheMembersCompletionsAndFlushesNoEntry) {
  Rig rig;
  const auto links = rig.links(2);
  const auto entries = rig.post_many(8, 64);
  const Message message = rig.send(links[0], 64);
  set_state(links[0].member.get(), IBV_QPS_ERR);
  rig.expect_event(IBV_EVENT_QP_LAST_WQE_REACHED, links[0].member.get());
  Rig::check_delivery(next_completion(rig.cq.get(), 0), entries[0], message);
  for (size_t i = 1; i < entries.size(); ++i) rig.receive(entries[i], rig.send(links[1], 64));
  rig.expect_quiet();
}

TEST(SrqLastWqe, ComesForEachFailureOfEachTypeWithAnEmptyQueue) {
  Rig rig;
  for (const ibv_qp_type type : rig.types({IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD})) {
    Link link = rig.link(type);
    for (int life = 0; life < 2; ++life) {
      set_state(link.member.get(), IBV_QPS_ERR);
      rig.expect_event(IBV_EVENT_QP_LAST_WQE_REACHED, link.member.get());
      rig.renew(link);
    }
  }
  rig.expect_quiet();
}

TEST(SrqLastWqe, ComesForAMemberThatNeverConnected) {
  Rig rig;
  const Qp qp = make_qp(rig.device.pd(), {.send_cq = rig.cq.get(), .srq = rig.srq.get()});
  to_init(qp.get());
  set_state(qp.get(), IBV_QPS_ERR);
  rig.expect_event(IBV_EVENT_QP_LAST_WQE_REACHED, qp.get());
}

TEST(SrqLastWqe, ComesWhenASendFailsTheMember) {
  for (const size_t posted : {4, 0}) {
    Rig rig;
    const Link link = rig.link();
    rig.post_many(posted, 64);
    fail_by_sending(rig, link);
    EXPECT_NE(next_completion(rig.cq.get()).status, IBV_WC_SUCCESS);
    rig.expect_event(IBV_EVENT_QP_LAST_WQE_REACHED, link.member.get());
  }
}

TEST(SrqLastWqe, ComesWhenEntriesFollowTheFailure) {
  Rig rig;
  const Link link = rig.link();
  fail_by_sending(rig, link);
  for (Deadline deadline; state_of(link.member.get()) != IBV_QPS_ERR;) deadline.pause("failure");
  sleep_ms(kQuietMs);
  rig.post_many(4, 64);
  EXPECT_NE(next_completion(rig.cq.get()).status, IBV_WC_SUCCESS);
  rig.expect_event(IBV_EVENT_QP_LAST_WQE_REACHED, link.member.get());
}

TEST(SrqLastWqe, ErrorFromAnEarlierLifeDoesNotHarmAReusedMember) {
  Rig rig;
  const Link link = rig.link();
  fail_by_sending(rig, link);
  for (Deadline deadline; state_of(link.member.get()) != IBV_QPS_ERR;) deadline.pause("failure");
  Rig::reconnect(link);
  while (try_async_event(rig.device.context())) continue;
  while (try_completion(rig.cq.get())) continue;
  rig.expect_quiet();
  rig.exchange(link);
}

TEST(SrqLastWqe, FailedMemberFlushesALaterSend) {
  Rig rig;
  const Link link = rig.link();
  rig.post_many(4, 64);
  set_state(link.member.get(), IBV_QPS_ERR);
  post_send(link.member.get(), {.id = 0xbeac0});
  const ibv_wc wc = next_completion(rig.cq.get());
  EXPECT_TRUE(wc.wr_id == 0xbeac0 && wc.status == IBV_WC_WR_FLUSH_ERR);
}

TEST(SrqAsyncFd, CarriesTheDevicesEventsToo) {
  Rig rig;
  const Link member = rig.link();
  const Link plain = rig.link_to({});
  rig.expect_event(provoke_event(member), member.member.get());
  set_state(member.member.get(), IBV_QPS_ERR);
  rig.expect_event(IBV_EVENT_QP_LAST_WQE_REACHED, member.member.get());
  rig.expect_event(provoke_event(plain), plain.member.get());
  set_state(plain.member.get(), IBV_QPS_ERR);
  rig.expect_quiet();
}

TEST(SrqAsyncFd, WakesAReaderThatBlockedBeforeTheFirstSrq) {
  const Device device;
  ibv_async_event events[2]{};
  std::atomic<int> read = 0;
  std::thread reader([&] {
    for (ibv_async_event& event : events) {
      if (ibv_get_async_event(device.context(), &event) == 0) ibv_ack_async_event(&event);
      ++read;
    }
  });
  sleep_ms(kQuietMs);
  const Cq cq = device.make_cq();
  const Srq srq = device.make_srq(4);
  const Qp qp = make_qp(device.pd(), {.send_cq = cq.get(), .srq = srq.get()});
  connect(qp.get(), address_of(qp.get()));
  const ibv_event_type provoked = provoke_event(qp.get(), qp.get());
  for (Deadline deadline; read < 1;) deadline.pause("the device's event");
  set_state(qp.get(), IBV_QPS_ERR);
  for (Deadline deadline; read < 2;) deadline.pause("the SRQ's event");
  reader.join();
  EXPECT_TRUE(events[0].event_type == provoked && events[0].element.qp == qp.get());
  EXPECT_TRUE(events[1].event_type == IBV_EVENT_QP_LAST_WQE_REACHED &&
              events[1].element.qp == qp.get());
}

// In the guest only: AddressSanitizer trips over its own stack marks when a thread is cancelled.
TEST(KernelAsyncFd, BlockedReaderCanBeCancelled) {
  Rig rig;
  const Link link = rig.link();
  const auto read_one = [](void* context) -> void* {
    static ibv_async_event event;
    ibv_get_async_event(static_cast<ibv_context*>(context), &event);
    return nullptr;
  };
  pthread_t reader{};
  ASSERT_EQ(pthread_create(&reader, nullptr, read_one, rig.device.context()), 0);
  sleep_ms(kQuietMs);
  pthread_cancel(reader);
  void* result = nullptr;
  pthread_join(reader, &result);
  EXPECT_EQ(result, PTHREAD_CANCELED);
  set_state(link.member.get(), IBV_QPS_ERR);
  rig.expect_event(IBV_EVENT_QP_LAST_WQE_REACHED, link.member.get());
}

TEST(SrqAsyncFd, ServesANonBlockingReaderUnderEdgeTriggeredEpoll) {
  Rig rig;
  const auto links = rig.links(3);
  const int fd = rig.device.context()->async_fd;
  ASSERT_EQ(fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK), 0);
  const int epoll = epoll_create1(EPOLL_CLOEXEC);
  epoll_event interest{.events = EPOLLIN | EPOLLET, .data = {}};
  ASSERT_EQ(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &interest), 0);

  const auto expect_wake_up = [&](ibv_event_type type, ibv_qp* qp) {
    EXPECT_EQ(epoll_wait(epoll, &interest, 1, kPatienceMs), 1);
    rig.expect_event(type, qp);
    ibv_async_event event{};
    EXPECT_TRUE(ibv_get_async_event(rig.device.context(), &event) == -1 && errno == EAGAIN);
    EXPECT_FALSE(is_readable(fd, 0));
  };
  for (const Link& link : links) {
    const Link plain = rig.link_to({});
    expect_wake_up(provoke_event(plain), plain.member.get());
    set_state(link.member.get(), IBV_QPS_ERR);
    expect_wake_up(IBV_EVENT_QP_LAST_WQE_REACHED, link.member.get());
  }
  close(epoll);
}

TEST(SrqAsyncFd, DropsUnreadEventsWithTheirObjects) {
  Rig rig;
  {
    const Link link = rig.link();
    ASSERT_EQ(rig.set_limit(5), 0);
    rig.exchange(link);
    set_state(link.member.get(), IBV_QPS_ERR);
    sleep_ms(kQuietMs);
  }
  EXPECT_EQ(ibv_destroy_srq(rig.srq.release()), 0);
  rig.expect_quiet();
}

TEST(SrqAsyncFd, DestroyWaitsForTheAcknowledgement) {
  Rig rig;
  Link link = rig.link();
  ASSERT_EQ(rig.set_limit(5), 0);
  const auto expect_wait = [&](auto& object) {
    ibv_async_event event{};
    ASSERT_TRUE(is_readable(rig.device.context()->async_fd, kPatienceMs));
    check(ibv_get_async_event(rig.device.context(), &event), "ibv_get_async_event");
    ASSERT_EQ(static_cast<void*>(event.element.qp), object.get());
    std::atomic<bool> destroyed = false;
    std::thread destroyer([&] {
      object.reset();
      destroyed = true;
    });
    sleep_ms(kQuietMs);
    EXPECT_FALSE(destroyed);
    ibv_ack_async_event(&event);
    destroyer.join();
  };
  set_state(link.member.get(), IBV_QPS_ERR);
  expect_wait(link.member);
  rig.exchange(rig.link());
  expect_wait(rig.srq);
}

}  // namespace
}  // namespace verbshim::test
