// What only the emulated SRQ does: its settings, and where it differs from a device's own.

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <functional>
#include <system_error>

#include "tests/verbs/process.h"
#include "tests/verbs/rig.h"

namespace verbshim::test {
namespace {

TEST(EmulationLog, NamesEachEmulatedQueue) {
  const ScopedEnv level("VERBSHIM_LOG", "info");
  const CapturedLog log;
  const Rig rig;
  EXPECT_TRUE(log.mentions("emulating an SRQ"));
}

TEST(EmulationGrowth, LoneMemberTakesAnySize) {
  Rig rig({.memory = 2 * kMiB});
  const Link link = rig.link();
  for (const uint32_t length : {2U, 20 * kKiB, 2U, 1024 * kKiB}) {
    const auto entries = rig.post_many(length < kKiB ? 40 : 1, length);
    for (const Entry& entry : entries) rig.receive(entry, rig.send(link, length));
  }
}

TEST(EmulationGrowth, LoneMemberTakesLargeEntriesBehindSmallOnes) {
  Rig rig({.memory = kMiB});
  const Link link = rig.link();
  auto entries = rig.post_many(10, 16);
  entries.push_back(rig.post(size_t{300} * kKiB));
  for (const Entry& entry : entries) rig.receive(entry, rig.send(link, entry.sge.length));
}

TEST(EmulationGrowth, SeveralMembersTakeTwiceTheSize) {
  Rig rig;
  const auto links = rig.links(3);
  for (const Entry& entry : rig.post_many(9, 4000)) rig.receive(entry, rig.send(links[0], 4000));
  for (const Link& link : links) rig.exchange(link, 8000);
}

TEST(EmulationGrowth, SeveralMembersTakeAJumpOneMessageAtATime) {
  Rig rig({.memory = kMiB});
  const auto links = rig.links(3);
  for (const Entry& entry : rig.post_many(9, 64)) rig.receive(entry, rig.send(links[0], 64));
  for (uint32_t i = 0; i < 30; ++i) rig.exchange(links[i % 3], 30 * kKiB - i);
}

TEST(EmulationGrowth, MinimumBufferAllowsAnyJumpBelowIt) {
  const ScopedEnv minimum("VERBSHIM_SRQ_MIN_BUFFER", "100K");
  Rig rig({.memory = kMiB});
  const auto links = rig.links(2);
  rig.exchange(links[0], 2);
  const auto entries = rig.post_many(2, size_t{100} * kKiB);
  const std::array messages{rig.send(links[0], 100 * kKiB), rig.send(links[1], 100 * kKiB)};
  for (size_t i = 0; i < 2; ++i) rig.receive(entries[i], messages[i]);
}

TEST(EmulationDepth, FullNeedsNoRetryInABurst) {
  const ScopedEnv depth("VERBSHIM_SRQ_DEPTH", "full");
  Rig rig;
  const auto links = rig.links(3, IBV_QPT_RC, LinkSpec{.rnr_retry = 0});
  for (const Link& link : links) {
    const auto entries = rig.post_many(63, 1000);
    std::vector<Message> messages(entries.size());
    for (Message& message : messages) message = rig.start_send(link, 1000);
    for (size_t i = 0; i < entries.size(); ++i) ASSERT_EQ(rig.sender_status(), IBV_WC_SUCCESS);
    for (size_t i = 0; i < entries.size(); ++i) rig.receive(entries[i], messages[i]);
  }
}

TEST(EmulationDepth, FullRefusesThePostThatPassesItsBudget) {
  const ScopedEnv depth("VERBSHIM_SRQ_DEPTH", "full");
  const ScopedEnv budget("VERBSHIM_SRQ_FULL_BUDGET", "1M");
  const CapturedLog log;
  Rig rig({.memory = kMiB});
  const auto links = rig.links(4, IBV_QPT_RC, LinkSpec{.rnr_retry = 0});
  std::vector<Entry> accepted;
  int error = 0;
  while (error == 0) {
    const Entry entry = rig.inbox.take(size_t{8} * kKiB);
    error = try_post_recv(rig.srq.get(), entry.id, {&entry.sge, 1});
    if (error == 0) accepted.push_back(entry);
  }
  EXPECT_TRUE(error == ENOMEM && log.mentions("srq_full_budget"));
  ASSERT_TRUE(accepted.size() >= 4 && accepted.size() <= 32) << accepted.size();
  for (const Entry& entry : accepted) rig.receive(entry, rig.send(links[3], 8 * kKiB));
}

TEST(EmulationDepth, FullCannotOutgrowItsMembers) {
  const ScopedEnv depth("VERBSHIM_SRQ_DEPTH", "full");
  Rig rig({.depth = 7});
  ASSERT_EQ(rig.resize(15), 0);
  const Link link = rig.link();
  EXPECT_EQ(rig.resize(1000), EINVAL);
  rig.exchange(link);
}

TEST(EmulationDepth, TinyBudgetStillServesEveryMember) {
  const ScopedEnv budget("VERBSHIM_SRQ_BUDGET", "4K");
  Rig rig({.memory = kMiB});
  const auto links = rig.links(8);
  const auto entries = rig.post_many(24, size_t{8} * kKiB);
  for (size_t i = 0; i < entries.size(); ++i) rig.receive(entries[i], rig.send(links[i % 8], 8000));
}

TEST(EmulationDepth, FullBudgetCapsPeersThatGiveUp) {
  const ScopedEnv budget("VERBSHIM_SRQ_BUDGET", "4K");
  const ScopedEnv full_budget("VERBSHIM_SRQ_FULL_BUDGET", "200K");
  const CapturedLog log;
  Rig rig;
  const auto entries = rig.post_many(63, 1000);
  const Link first = rig.link(IBV_QPT_RC, LinkSpec{.rnr_retry = 3});
  EXPECT_FALSE(log.mentions("rnr_retry"));
  const Link second = rig.link(IBV_QPT_RC, LinkSpec{.rnr_retry = 3});
  EXPECT_TRUE(log.mentions("has few retries"));
  rig.receive(entries[0], rig.send(second, 1000));
}

class EmulationLending : public testing::Test {
 protected:
  static constexpr uint32_t kLarge = 32 * kKiB;

  // A lent entry goes to the member that holds it, so any of them may be next.
  void pass_one(const Link& link, std::vector<Entry>& posted) {
    const Message message = rig.send(link, kLarge - 5);
    const ibv_wc wc = next_completion(rig.cq.get());
    const auto entry = std::find_if(posted.begin(), posted.end(),
                                    [&](const Entry& each) { return each.id == wc.wr_id; });
    ASSERT_NE(entry, posted.end());
    Rig::check_delivery(wc, *entry, message);
    posted.erase(entry);
  }

  const ScopedEnv lend{"VERBSHIM_SRQ_LEND", "always"};
  const ScopedEnv minimum{"VERBSHIM_SRQ_LEND_MIN", "32K"};
  Rig rig{{.memory = 2 * kMiB}};
};

TEST_F(EmulationLending, KeepsTheOrderForALoneMember) {
  const Link link = rig.link();
  std::vector<Entry> entries;
  entries.reserve(12);
  for (int i = 0; i < 12; ++i) entries.push_back(rig.post(i % 3 == 0 ? 100 : kLarge));
  for (const Entry& entry : entries) rig.receive(entry, rig.send(link, entry.sge.length));
}

TEST_F(EmulationLending, LetsTheDeviceRefuseALongMessage) {
  const Link link = rig.link();
  const auto entries = rig.post_many(16, kLarge);
  rig.receive(entries[0], rig.send(link, kLarge));  // Staged while it was the only entry.
  rig.start_send(link, kLarge + 1);
  EXPECT_NE(rig.sender_status(), IBV_WC_SUCCESS);
  const ibv_wc wc = next_completion(rig.cq.get());
  EXPECT_TRUE(wc.wr_id == entries[1].id && wc.status != IBV_WC_SUCCESS);
  Arena::check_guards(entries[1], kLarge);
}

TEST_F(EmulationLending, ServesEveryMemberOfAProgramThatReposts) {
  const auto links = rig.links(5);
  auto posted = rig.post_many(8, kLarge);
  for (size_t i = 0; i < 30; ++i) {
    pass_one(links[i < 20 ? 0 : i % 5], posted);
    posted.push_back(rig.post(kLarge));
  }
}

TEST_F(EmulationLending, GetsEntriesBackFromMembersThatGo) {
  auto links = rig.links(4);
  auto posted = rig.post_many(24, kLarge);
  for (const Link& link : links) pass_one(link, posted);
  set_state(links[1].member.get(), IBV_QPS_ERR);
  rig.expect_event(IBV_EVENT_QP_LAST_WQE_REACHED, links[1].member.get());
  set_state(links[2].member.get(), IBV_QPS_RESET);
  links.pop_back();
  for (size_t left = posted.size(); left != 0; --left) pass_one(links[0], posted);
  rig.expect_quiet();
}

// Soft-RoCE cannot register memory in these ways.

TEST(SimulatedRegion, ThatIsZeroBasedIsAddressedByOffset) {
  Rig rig;
  const Link link = rig.link();
  Arena memory(Buffer(rig.device.pd(), 4096, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_ZERO_BASED));
  Entry entry = memory.take(100);
  entry.sge.addr -= memory.buffer().address();
  post_recv(rig.srq.get(), entry.id, entry.sge);
  rig.receive(entry, rig.send(link, 100));
}

TEST(SimulatedRegion, LosesAndRegainsWriteAccess) {
  Rig rig;
  const Link link = rig.link();
  const auto set_access = [&](int access) {
    return ibv_rereg_mr(rig.inbox.buffer().mr(), IBV_REREG_MR_CHANGE_ACCESS, nullptr, nullptr, 0,
                        access);
  };
  const Entry entry = rig.post(100);
  ASSERT_EQ(set_access(IBV_ACCESS_REMOTE_READ), 0);
  rig.start_send(link, 100);
  EXPECT_NE(next_completion(rig.cq.get()).status, IBV_WC_SUCCESS);
  Arena::check_guards(entry, 0);
  next_completion(rig.peer_cq.get());
  ASSERT_EQ(set_access(IBV_ACCESS_LOCAL_WRITE), 0);
  rig.exchange(rig.link());
}

// The simulated device takes a memory file for a dma-buf.
class SimulatedDmaBuf : public testing::Test {
 protected:
  static constexpr size_t kSize = 8192;

  void SetUp() override {
    const int file = memfd_create("dma-buf", MFD_CLOEXEC);
    ASSERT_EQ(ftruncate(file, kSize), 0);
    view = static_cast<uint8_t*>(mmap(nullptr, kSize, PROT_READ, MAP_SHARED, file, 0));
    region.reset(ibv_reg_dmabuf_mr(rig.device.pd(), 0, kSize, 0, file, IBV_ACCESS_LOCAL_WRITE));
    close(file);
    ASSERT_TRUE(view != MAP_FAILED && region);
  }
  void TearDown() override { munmap(view, kSize); }

  int post(uint64_t index) {
    const ibv_sge sge{.addr = index * kKiB, .length = kKiB, .lkey = region->lkey};
    return try_post_recv(rig.srq.get(), index, {&sge, 1});
  }

  void expect_message(const Link& link, uint64_t index) {
    const Message message = rig.send(link, kKiB);
    ASSERT_EQ(next_success(rig.cq.get()).wr_id, index);
    check_payload({view + index * kKiB, kKiB}, message.seed);
  }

  Rig rig;
  uint8_t* view = nullptr;
  Mr region;
};

TEST_F(SimulatedDmaBuf, KeepsItsPlaceAmongOtherEntries) {
  const Link link = rig.link();
  ASSERT_EQ(post(0) + post(1), 0);
  const Entry ordinary = rig.post(100);
  ASSERT_EQ(post(2), 0);
  expect_message(link, 0);
  Rig::reconnect(link);
  expect_message(link, 1);
  rig.receive(ordinary, rig.send(link, 100));
  expect_message(link, 2);
}

TEST_F(SimulatedDmaBuf, ServesEveryMemberOldestFirst) {
  const auto links = rig.links(3);
  for (uint64_t index = 0; index < 6; ++index) ASSERT_EQ(post(index), 0);
  for (uint64_t index = 0; index < 6; ++index) expect_message(links[index / 4 * 2], index);
}

// Soft-RoCE's own SRQ departs from the specification in these.

TEST(EmulationFollowsSpec, KeysBelongToTheQueuesDomain) {
  Rig rig;
  const Pd other = make_pd(rig.device.context());
  const Link inside = rig.link();
  const Link outside = rig.link_to({.srq = rig.srq.get()}, {}, other.get());
  rig.exchange(outside);
  rig.exchange(inside);
}

TEST(EmulationFollowsSpec, CreationIgnoresTheLimit) {
  Rig rig;
  ibv_srq_init_attr init{.srq_context = nullptr, .attr = {15, 1, 10}};
  rig.srq.reset(check(ibv_create_srq(rig.device.pd(), &init), "ibv_create_srq"));
  const Link link = rig.link();
  rig.exchange(link);
  rig.expect_quiet();
}

TEST(EmulationFollowsSpec, ErrorWakesSolicitedOnlyArming) {
  Rig rig;
  const Link link = rig.link();
  rig.post(10);
  check(ibv_req_notify_cq(rig.cq.get(), 1), "ibv_req_notify_cq");
  rig.start_send(link, 11);
  next_cq_event(rig.channel.get());
  EXPECT_EQ(next_completion(rig.cq.get(), 0).status, IBV_WC_LOC_LEN_ERR);
}

TEST(EmulationFollowsSpec, LastWqeComesOncePerFailure) {
  Rig rig;
  const Link link = rig.link(rig.types({IBV_QPT_UC, IBV_QPT_RC}).front());
  rig.post_many(4, 100);
  set_state(link.member.get(), IBV_QPS_ERR);
  rig.expect_event(IBV_EVENT_QP_LAST_WQE_REACHED, link.member.get());
  set_state(link.member.get(), IBV_QPS_ERR);
  rig.start_send(link, 10);
  rig.expect_quiet();
}

// Each of these is a row of the table in docs/srq.md.

// Two members that hold staged buffers while the SRQ is empty.
class EmulationDifference : public testing::Test {
 protected:
  void SetUp() override {
    for (const Entry& entry : rig.post_many(8, 100)) rig.receive(entry, rig.send(links[0], 100));
  }

  Rig rig;
  const std::vector<Link> links = rig.links(2);
};

TEST_F(EmulationDifference, SenderIsAcknowledgedWhileTheQueueIsEmpty) {
  const Message message = rig.send(links[1], 100);
  rig.expect_quiet();
  rig.receive(rig.post(100), message);
}

TEST_F(EmulationDifference, AcknowledgedMessageThatHadNoEntryFollowsLastWqe) {
  const Message message = rig.send(links[1], 100);
  set_state(links[1].member.get(), IBV_QPS_ERR);
  rig.expect_event(IBV_EVENT_QP_LAST_WQE_REACHED, links[1].member.get());
  rig.receive(rig.post(100), message);
}

TEST_F(EmulationDifference, ResetDiscardsAnAcknowledgedMessageThatHadNoEntry) {
  rig.send(links[1], 100);
  Rig::reconnect(links[1]);
  rig.exchange(links[0]);
}

TEST_F(EmulationDifference, SenderIsAcknowledgedForAMessageTooLong) {
  rig.post(99);
  rig.send(links[1], 100);
  EXPECT_EQ(next_completion(rig.cq.get()).status, IBV_WC_LOC_LEN_ERR);
}

TEST_F(EmulationDifference, SenderIsAcknowledgedForAnEntryWithABadKey) {
  ibv_sge sge = rig.inbox.take(100).sge;
  sge.lkey = ~sge.lkey;
  post_recv(rig.srq.get(), 1, sge);
  rig.send(links[1], 100);
  EXPECT_EQ(next_completion(rig.cq.get()).status, IBV_WC_LOC_PROT_ERR);
}

TEST_F(EmulationDifference, LateCopyOverwritesALaterWrite) {
  const Entry entry = rig.inbox.take(100);
  const Message message = rig.send(links[1], 100);
  const Message write = rig.send(links[1], 100,
                                 {.opcode = IBV_WR_RDMA_WRITE,
                                  .remote_address = entry.sge.addr,
                                  .rkey = rig.inbox.buffer().rkey()});
  check_payload(entry.bytes, write.seed);
  post_recv(rig.srq.get(), entry.id, entry.sge);
  rig.receive(entry, message);
}

TEST_F(EmulationDifference, CopyGoesThroughTheCurrentMapping) {
  Arena memory(Buffer(rig.device.pd(), 4096));
  // A device would go on writing to the page that it pinned.
  ASSERT_NE(mmap(memory.buffer().data(), 4096, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
            MAP_FAILED);
  const Entry entry = memory.take(100);
  post_recv(rig.srq.get(), entry.id, entry.sge);
  rig.receive(entry, rig.send(links[1], 100));
}

TEST_F(EmulationDifference, MessageThatWaitedCountsAsSolicited) {
  rig.send(links[1], 100);
  check(ibv_req_notify_cq(rig.cq.get(), 1), "ibv_req_notify_cq");
  rig.post(100);
  EXPECT_EQ(next_cq_event(rig.channel.get()), rig.cq.get());
}

TEST_F(EmulationDifference, DroppedSolicitedMessageAnnouncesAnEarlierOne) {
  const Link lossy = rig.link(IBV_QPT_UC);
  rig.post(100);
  check(ibv_req_notify_cq(rig.cq.get(), 1), "ibv_req_notify_cq");
  rig.send(links[1], 100);
  rig.start_send(lossy, 100, {.flags = IBV_SEND_SIGNALED | IBV_SEND_SOLICITED});
  EXPECT_EQ(next_cq_event(rig.channel.get()), rig.cq.get());
}

TEST_F(EmulationDifference, SecondCqOfAQueueWidensSolicitedOnlyArming) {
  const Cq second = rig.device.make_cq(16, rig.channel.get());
  const Link other = rig.link_to({.send_cq = second.get(), .srq = rig.srq.get()});
  rig.post(100);
  check(ibv_req_notify_cq(second.get(), 0), "ibv_req_notify_cq");
  check(ibv_req_notify_cq(rig.cq.get(), 1), "ibv_req_notify_cq");
  rig.send(links[1], 100);
  EXPECT_EQ(next_cq_event(rig.channel.get()), rig.cq.get());
}

TEST_F(EmulationDifference, ArmingBeforeACqsFirstMemberIsForAnyMessage) {
  const Cq fresh = rig.device.make_cq(16, rig.channel.get());
  check(ibv_req_notify_cq(fresh.get(), 1), "ibv_req_notify_cq");
  const Link link = rig.link_to({.send_cq = fresh.get(), .srq = rig.srq.get()});
  rig.post(100);
  rig.send(link, 100);
  EXPECT_EQ(next_cq_event(rig.channel.get()), fresh.get());
}

TEST_F(EmulationDifference, SolicitedOnlyArmingKeepsTheThreadLookingIn) {
  const auto entries = rig.post_many(60, 100);
  check(ibv_req_notify_cq(rig.cq.get(), 1), "ibv_req_notify_cq");
  sleep_ms(300);
  const uint64_t wakes = plugin_threads().at(0).context_switches;
  for (Deadline deadline; plugin_threads().at(0).context_switches < wakes + 2; sleep_ms(20)) {
    deadline.pause("the thread's next look");
  }
  // More than a member stages, with no call on the receiving side.
  std::vector<Message> messages(entries.size());
  for (Message& message : messages) message = rig.send(links[1], 100);
  EXPECT_EQ(try_cq_event(rig.channel.get()), nullptr);
  for (size_t i = 0; i < entries.size(); ++i) rig.receive(entries[i], messages[i]);
}

TEST(EmulationDifferenceAlone, LastWqeWaitsUntilTheFailedSendIsPolled) {
  Rig rig;
  const Link link = rig.link();
  post_send(link.member.get(), {.sge = rig.inbox.take(8).sge, .opcode = IBV_WR_RDMA_WRITE});
  EXPECT_FALSE(is_readable(rig.device.context()->async_fd, kQuietMs));
  EXPECT_EQ(next_completion(rig.cq.get()).status, IBV_WC_REM_ACCESS_ERR);
  rig.expect_event(IBV_EVENT_QP_LAST_WQE_REACHED, link.member.get());
}

// Solicited-only arming keeps the background thread away for up to 128 ms at a time.
class EmulationDifferenceInOrder : public testing::Test {
 protected:
  // `is_copied` says whether the message can be seen in its entry, with no poll of the CQ.
  void expect_copy_to_lag(const std::function<bool(const Entry&, const Message&)>& is_copied) {
    check(ibv_req_notify_cq(rig.cq.get(), 1), "ibv_req_notify_cq");
    bool lagged = false;
    for (Deadline deadline; !lagged; deadline.pause("a copy that lags")) {
      const Entry entry = rig.post(100);
      sleep_ms(30);
      const Message message = rig.send(link, 100);
      lagged = !is_copied(entry, message);
      rig.receive(entry, message);
      EXPECT_TRUE(is_copied(entry, message));
    }
  }

  Rig rig;
  const Link link = rig.link(IBV_QPT_RC, LinkSpec{});
};

TEST_F(EmulationDifferenceInOrder, ReadAfterACompletedSendCanMissIt) {
  expect_copy_to_lag([&](const Entry& entry, const Message& message) {
    const Entry copy = rig.outbox.take(100);
    post_send(link.sender.get(), {.sge = copy.sge,
                                  .opcode = IBV_WR_RDMA_READ,
                                  .remote_address = entry.sge.addr,
                                  .rkey = rig.inbox.buffer().rkey()});
    next_success(rig.peer_cq.get());
    return is_payload(copy.bytes, message.seed);
  });
}

TEST_F(EmulationDifferenceInOrder, FlagCanBeSeenBeforeTheMessage) {
  expect_copy_to_lag([&](const Entry& entry, const Message& message) {
    const Entry flag = rig.inbox.take(8);
    const Message write = rig.send(link, 8,
                                   {.opcode = IBV_WR_RDMA_WRITE,
                                    .remote_address = flag.sge.addr,
                                    .rkey = rig.inbox.buffer().rkey()});
    check_payload(flag.bytes, write.seed);
    return is_payload(entry.bytes, message.seed);
  });
}

TEST(EmulationDifferenceInGrowth, PastTheOverflowBufferFailsTheConnection) {
  const CapturedLog log;
  Rig rig({.memory = 3 * kMiB});
  const auto links = rig.links(2);
  rig.exchange(links[0]);
  const Entry entry = rig.post(2 * kMiB);
  rig.start_send(links[1], 2 * kMiB);
  EXPECT_NE(rig.sender_status(), IBV_WC_SUCCESS);
  const ibv_wc wc = next_completion(rig.cq.get());
  EXPECT_TRUE(wc.wr_id == entry.id && wc.status == IBV_WC_LOC_LEN_ERR);
  rig.expect_event(IBV_EVENT_QP_LAST_WQE_REACHED, links[1].member.get());
  EXPECT_TRUE(log.mentions("srq_min_buffer"));
  Arena::check_guards(entry, 0);

  Rig::reconnect(links[1]);
  rig.exchange(links[1], 2 * kMiB);
}

TEST(EmulationDifferenceInGrowth, TwoMessagesInTheOverflowBufferFailTheirConnections) {
  const CapturedLog log;
  Rig rig;
  const auto links = rig.links(3);
  rig.exchange(links[0]);
  // With the SRQ empty, neither is copied before the other has come.
  for (const int member : {1, 2}) rig.send(links[member], 20 * kKiB);
  for (int i = 0; i < 2; ++i) {
    const Entry entry = rig.post(size_t{20} * kKiB);
    const ibv_wc wc = next_completion(rig.cq.get());
    EXPECT_TRUE(wc.wr_id == entry.id && wc.status == IBV_WC_LOC_LEN_ERR);
  }
  EXPECT_TRUE(log.mentions("srq_min_buffer"));
  rig.exchange(links[0], 20 * kKiB);
}

}  // namespace
}  // namespace verbshim::test
