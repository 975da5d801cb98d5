// The SRQ on devices that differ in what they allow, and at the limits of their memory.

#include <sys/mman.h>
#include <unistd.h>

#include "tests/unit/fixture.h"

namespace verbshim::test {
namespace {

using testing::IsSubstring;

constexpr uint32_t kMiB = 1 << 20;

using SrqOnDevice = PersonalityTest;
FOR_EACH_PERSONALITY(SrqOnDevice);

TEST_P(SrqOnDevice, ScattersOverMoreSgesThanTheDeviceTakes) {
  SrqRig rig(8, 1024, 4);
  const std::array parts{rig.to.slot(3, 10), rig.to.slot(2, 0), rig.to.slot(1, 30), rig.to.slot(0)};
  ASSERT_EQ(try_post_recv(rig.srq.get(), 9, parts), 0);
  rig.send(rig.connect(), 100);
  EXPECT_EQ(next_success(rig.to.cq.get()).byte_len, 100);
  EXPECT_TRUE(is_payload(rig.to.bytes(3, 10), 0));
  EXPECT_TRUE(is_payload(rig.to.bytes(1, 30), 0, 10));
  EXPECT_TRUE(is_payload(rig.to.bytes(0, 60), 0, 40));
}

TEST_P(SrqOnDevice, WakesASleepingProgram) {
  SrqRig rig;
  const Connection& connection = rig.connect();
  for (int round = 0; round < 100; ++round) {
    rig.post();
    ASSERT_EQ(ibv_req_notify_cq(rig.to.cq.get(), 0), 0);
    rig.send(connection);
    EXPECT_EQ(next_cq_event(rig.to.channel.get()), rig.to.cq.get());
    rig.receive();
  }
}

using SrqEvents = PluginTest;

// Without an IPv4 address the CQ's notifier cannot connect to itself.
TEST_F(SrqEvents, ReachAProgramOnIwarpWithoutIpv4) {
  sim::reset(2, {.link = sim::Link::iwarp, .has_ipv4 = false});
  SrqRig rig;
  const Connection& connection = rig.connect();
  for (int round = 0; round < 20; ++round) {
    rig.post();
    ASSERT_EQ(ibv_req_notify_cq(rig.to.cq.get(), 0), 0);
    rig.send(connection);
    EXPECT_EQ(next_cq_event(rig.to.channel.get()), rig.to.cq.get());
    rig.receive();
  }
}

TEST_P(SrqOnDevice, FailedMemberReportsLastWqeAndTakesNoBuffer) {
  // With nothing posted there is no receive to flush, and some devices refuse a late one.
  for (const int posted : {0, 8}) {
    SrqRig rig;
    rig.post(posted);
    const Connection& failing = rig.connect();
    set_state(failing.member.get(), IBV_QPS_ERR);
    const ibv_async_event event = next_async_event(rig.to.device.context());
    EXPECT_EQ(event.event_type, IBV_EVENT_QP_LAST_WQE_REACHED);
    EXPECT_EQ(event.element.qp, failing.member.get());
    rig.exchange(rig.connect());
    EXPECT_FALSE(try_async_event(rig.to.device.context()));
  }
}

TEST_P(SrqOnDevice, FailureThatNoVerbCausedReportsLastWqe) {
  for (const int posted : {0, 8}) {
    SrqRig rig;
    rig.post(posted);
    const Connection& connection = rig.connect();
    ASSERT_EQ(sim::kill_connections(2), 2);
    ibv_async_event event{};
    while (event.event_type != IBV_EVENT_QP_LAST_WQE_REACHED) {
      event = next_async_event(rig.to.device.context());
      EXPECT_EQ(event.element.qp, connection.member.get());
    }
    EXPECT_FALSE(try_completion(rig.to.cq.get()));
  }
}

using SrqDepth = PluginTest;

TEST_F(SrqDepth, IwarpSurvivesABurstAsDeepAsTheSrq) {
  sim::reset(2, sim::iwarp);
  SrqRig rig(128);
  for (int i = 0; i < 4; ++i) rig.connect();
  for (const Connection& connection : rig.connections) {
    rig.post(128);
    for (int i = 0; i < 128; ++i) rig.send(connection);
    for (int i = 0; i < 128; ++i) rig.receive();
  }
  EXPECT_EQ(sim::totals().rnr_waits, 0);
}

TEST_F(SrqDepth, IwarpHangUpOnAnEmptySrqIsReportedAtTheNextModify) {
  sim::reset(2, sim::iwarp);
  SrqRig rig;
  const Connection& connection = rig.connect();
  // The kernel fails the member with no verb, no event and no receive to flush.
  connection.link->client.hang_up();
  EXPECT_FALSE(try_async_event(rig.to.device.context(), 20));
  set_state(connection.member.get(), IBV_QPS_ERR);
  EXPECT_EQ(next_async_event(rig.to.device.context()).event_type, IBV_EVENT_QP_LAST_WQE_REACHED);
}

TEST_F(SrqDepth, IwarpRefusesWhatWouldNotFitAndServesTheRest) {
  sim::reset(2, sim::iwarp);
  const ScopedEnv budget("VERBSHIM_SRQ_FULL_BUDGET", "1M");
  SrqRig rig(64);
  rig.post(64);
  const std::string log = log_of([&] {
    EXPECT_EQ(error_of([&] {
                while (rig.connections.size() < 100) rig.connect();
              }),
              ENOMEM);
  });
  EXPECT_PRED_FORMAT2(IsSubstring, "srq_full_budget", log);
  ASSERT_FALSE(rig.connections.empty());
  for (int i = 0; i < 64; ++i) rig.send(rig.connections.back());
  for (int i = 0; i < 64; ++i) rig.receive();
}

TEST_F(SrqDepth, FullDepthServesPeersThatNeverRetry) {
  const ScopedEnv depth("VERBSHIM_SRQ_DEPTH", "full");
  SrqRig rig(128);
  for (int i = 0; i < 4; ++i) rig.connect({.rnr_retry = 0});
  rig.post(128);
  for (int i = 0; i < 128; ++i) rig.send(rig.connections[2]);
  for (int i = 0; i < 128; ++i) rig.receive();
  EXPECT_EQ(sim::totals().rnr_waits, 0);
}

TEST_F(SrqDepth, GoesToAHotSenderThatStartedWithOneBuffer) {
  const ScopedEnv budget("VERBSHIM_SRQ_BUDGET", "2M");
  SrqRig rig(64, 4096);
  rig.post(64);
  for (int i = 0; i < 64; ++i) rig.connect();
  const auto burst_waits = [&] {
    const uint64_t before = sim::totals().rnr_waits;
    // The whole burst arrives before the background thread can act on its first message.
    sim::set_link(0, false);
    for (int i = 0; i < 8; ++i) rig.send(rig.connections.back());
    sim::set_link(0, true);
    for (int i = 0; i < 8; ++i) rig.receive();
    rig.post(8);
    return sim::totals().rnr_waits != before;
  };
  EXPECT_TRUE(burst_waits());
  for (Deadline deadline; burst_waits();) deadline.pause("the member to be deepened");
}

TEST_F(SrqDepth, FirstBurstAsDeepAsTheSrqMeetsNoRnr) {
  SrqRig rig(64);
  rig.post(64);
  for (int i = 0; i < 4; ++i) rig.connect();
  for (int i = 0; i < 64; ++i) rig.send(rig.connections.back());
  for (int i = 0; i < 64; ++i) rig.receive();
  EXPECT_EQ(sim::totals().rnr_waits, 0);
}

TEST_F(SrqDepth, PeersThatGiveUpGetFullDepthPastTheBudget) {
  const ScopedEnv budget("VERBSHIM_SRQ_BUDGET", "4K");
  SrqRig rig(64);
  rig.post(64);
  for (int i = 0; i < 4; ++i) rig.connect({.rnr_retry = 0});
  for (int i = 0; i < 64; ++i) rig.send(rig.connections.back());
  for (int i = 0; i < 64; ++i) rig.receive();
  EXPECT_EQ(sim::totals().rnr_waits, 0);
}

using SrqMemory = PluginTest;

TEST_F(SrqMemory, IsGivenBackWhenConnectionsGo) {
  SrqRig rig(64, 4096);
  const int64_t programs_own = sim::usage(1).pinned_bytes;
  const auto staged = [&] { return sim::usage(1).pinned_bytes - programs_own; };
  rig.post(64);
  for (int i = 0; i < 16; ++i) rig.connect({.rnr_retry = 0});
  const int64_t most = staged();
  while (rig.connections.size() > 2) rig.connections.pop_back();
  for (Deadline deadline; staged() > most / 2;) deadline.pause("spare buffers to be unpinned");
  rig.connections.clear();
  EXPECT_EQ(staged(), 0);
}

TEST_F(SrqMemory, LockedMemoryLimitFailsTheCallAndIsNamed) {
  SrqRig rig(16, 64 << 10);
  sim::set_locked_memory_limit(sim::usage().pinned_bytes);
  const std::string log = log_of([&] {
    EXPECT_EQ(error_of([&] {
                rig.post();
                rig.connect();
              }),
              ENOMEM);
  });
  EXPECT_PRED_FORMAT2(IsSubstring, "ulimit -l", log);
  sim::set_locked_memory_limit(UINT64_MAX);
  rig.exchange(rig.connect());
}

TEST_F(SrqMemory, TrafficGoesOnWhenStagingCannotGrow) {
  SrqRig rig(256, 8 << 10);
  rig.post(256);
  for (int i = 0; i < 8; ++i) rig.connect();
  sim::set_locked_memory_limit(sim::usage().pinned_bytes);
  for (const Connection& connection : rig.connections) {
    for (int i = 0; i < 256; ++i) rig.send(connection, 8 << 10);
    for (int i = 0; i < 256; ++i) rig.receive();
    rig.post(256);
  }
  EXPECT_EQ(rig.received, 8 * 256);
}

TEST_F(SrqMemory, ThousandConnectionsPinAtMost32MiB) {
  const ScopedEnv budget("VERBSHIM_SRQ_BUDGET", "28M");
  SrqRig rig(4096, 8 << 10);
  const int64_t programs_own = sim::usage(1).pinned_bytes;
  rig.post(4096);
  for (int i = 0; i < scaled(1024); ++i) rig.connect();
  for (const Connection& connection : rig.connections) {
    for (int i = 0; i < 32; ++i) rig.send(connection);
    for (int i = 0; i < 32; ++i) rig.receive();
    rig.post(32);
    ASSERT_LE(sim::usage(1).pinned_bytes - programs_own, 32 * kMiB);
  }
}

// Memory that only the device can reach: no address in its region is mapped in this process.
class DmaBuf {
 public:
  static constexpr uint64_t kIova = 0x1000;
  static constexpr uint32_t kSlot = 4096;

  explicit DmaBuf(ibv_pd* pd) : file_(memfd_create("dma-buf", MFD_CLOEXEC)) {
    check(ftruncate(file_, kMiB), "ftruncate");
    mr_.reset(check(ibv_reg_dmabuf_mr(pd, 0, kMiB, kIova, file_, IBV_ACCESS_LOCAL_WRITE), "reg"));
  }
  DmaBuf(const DmaBuf&) = delete;
  DmaBuf& operator=(const DmaBuf&) = delete;
  ~DmaBuf() { close(file_); }

  [[nodiscard]] ibv_sge slot(uint64_t number) const {
    return {kIova + number * kSlot, kSlot, mr_->lkey};
  }
  [[nodiscard]] bool holds(uint64_t number, uint32_t length) const {
    std::vector<uint8_t> bytes(length);
    return pread(file_, bytes.data(), length, static_cast<off_t>(number * kSlot)) == length &&
           is_payload(bytes, number);
  }

 private:
  int file_;
  Mr mr_;
};

using SrqLending = PluginTest;

TEST_F(SrqLending, LoneMemberReceivesIntoUnreachableMemory) {
  for (const bool post_first : {false, true}) {
    SrqRig rig;
    const DmaBuf memory(rig.to.device.pd());
    if (!post_first) rig.connect();
    for (uint64_t i = 0; i < 16; ++i) {
      post_recv(rig.srq.get(), i, i % 3 == 1 ? rig.to.slot(i) : memory.slot(i));
    }
    if (post_first) rig.connect();
    for (uint64_t i = 0; i < 16; ++i) {
      rig.send(rig.connections.front(), 1000);
      EXPECT_EQ(next_success(rig.to.cq.get()).wr_id, i);
      EXPECT_TRUE(i % 3 == 1 ? is_payload(rig.to.bytes(i, 1000), i) : memory.holds(i, 1000)) << i;
    }
  }
}

TEST_F(SrqLending, LentBufferOutlivesItsMember) {
  SrqRig rig;
  const DmaBuf memory(rig.to.device.pd());
  rig.connect();
  for (uint64_t i = 0; i < 4; ++i) post_recv(rig.srq.get(), i, memory.slot(i));
  rig.connections.clear();
  rig.send(rig.connect());
  EXPECT_EQ(next_success(rig.to.cq.get()).wr_id, 0);
  EXPECT_TRUE(memory.holds(0, 100));
}

TEST_P(SrqOnDevice, SeveralMembersReceiveIntoUnreachableMemoryOldestFirst) {
  for (const bool post_first : {false, true}) {
    SrqRig rig;
    const DmaBuf memory(rig.to.device.pd());
    const auto post = [&] {
      for (uint64_t i = 0; i < 32; ++i) {
        post_recv(rig.srq.get(), i, i % 3 == 1 ? rig.to.slot(i) : memory.slot(i));
      }
    };
    if (post_first) post();
    for (int i = 0; i < 3; ++i) rig.connect();
    if (!post_first) post();
    for (uint64_t i = 0; i < 32; ++i) {
      if (i % 8 == 0) {
        for (int burst = 0; burst < 8; ++burst) rig.send(rig.connections[i / 8 % 3], 1000);
      }
      EXPECT_EQ(next_success(rig.to.cq.get()).wr_id, i);
      EXPECT_TRUE(i % 3 == 1 ? is_payload(rig.to.bytes(i, 1000), i) : memory.holds(i, 1000)) << i;
    }
  }
}

TEST_F(SrqLending, MessageOnItsWayToUnreachableMemoryOutlivesItsMember) {
  SrqRig rig;
  const DmaBuf memory(rig.to.device.pd());
  for (int i = 0; i < 2; ++i) rig.connect();
  for (uint64_t i = 0; i < 8; ++i) post_recv(rig.srq.get(), i, memory.slot(i));
  for (int i = 0; i < 8; ++i) rig.send(rig.connections.back());
  for (int i = 0; i < 8; ++i) next_success(rig.from.cq.get());
  rig.connections.pop_back();
  for (uint64_t i = 0; i < 8; ++i) {
    EXPECT_EQ(next_success(rig.to.cq.get()).wr_id, i);
    EXPECT_TRUE(memory.holds(i, 100));
  }
}

TEST_F(SrqLending, EntryTooLongToStageIsLentToALoneMemberOnly) {
  const ScopedEnv budget("VERBSHIM_SRQ_BUDGET", "16K");
  SrqRig rig;
  const DmaBuf memory(rig.to.device.pd());
  const int64_t programs_own = sim::usage(1).pinned_bytes;
  rig.connect();
  post_recv(rig.srq.get(), 0, memory.slot(0));
  EXPECT_LT(sim::usage(1).pinned_bytes - programs_own, 2 * DmaBuf::kSlot);
  const auto second = [&] { EXPECT_EQ(error_of([&] { rig.connect(); }), EINVAL); };
  EXPECT_PRED_FORMAT2(IsSubstring, "srq_lend", log_of(second));
  rig.send(rig.connections.front());
  EXPECT_EQ(next_success(rig.to.cq.get()).wr_id, 0);
  EXPECT_TRUE(memory.holds(0, 100));
}

TEST_F(SrqLending, OffRefusesUnreachableMemory) {
  const ScopedEnv lend("VERBSHIM_SRQ_LEND", "off");
  const SrqRig rig;
  const DmaBuf memory(rig.to.device.pd());
  const auto post = [&] {
    EXPECT_EQ(error_of([&] { post_recv(rig.srq.get(), 0, memory.slot(0)); }), EINVAL);
  };
  EXPECT_PRED_FORMAT2(IsSubstring, "srq_lend", log_of(post));
}

TEST_F(SrqLending, AlwaysServesSeveralMembersFromUnreachableMemory) {
  const ScopedEnv lend("VERBSHIM_SRQ_LEND", "always");
  SrqRig rig;
  const DmaBuf memory(rig.to.device.pd());
  for (int i = 0; i < 3; ++i) rig.connect();
  for (uint64_t i = 0; i < 64; ++i) post_recv(rig.srq.get(), i, memory.slot(0));
  for (uint64_t i = 0; i < 200; ++i) {
    fill_payload(rig.from.bytes(0, 500), 0);
    post_send(rig.connections[i / 7 % 3].sender.get(), {.sge = rig.from.slot(0, 500)});
    next_success(rig.from.cq.get());
    post_recv(rig.srq.get(), next_success(rig.to.cq.get()).wr_id, memory.slot(0));
  }
  EXPECT_TRUE(memory.holds(0, 500));
}

}  // namespace
}  // namespace verbshim::test
