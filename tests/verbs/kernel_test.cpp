// What needs a kernel's RDMA stack: librdmacm, iWARP, memory windows and pinned memory.

#include <gtest/gtest.h>
#include <rdma/rdma_cma.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <system_error>

#include "tests/verbs/process.h"
#include "tests/verbs/rig.h"
#include "tests/verbs/switchboard.h"

namespace verbshim::test {
namespace {

// These run on Soft-RoCE and on Soft-iWARP.
class Connected : public testing::Test {
 protected:
  Switchboard switchboard;
  Rig rig{{.depth = 255, .sges = 2, .memory = kMiB, .context = switchboard.context()}};

  Link link() { return rig.link_through(switchboard); }
};

TEST_F(Connected, BurstAsDeepAsTheQueueSurvivesOnEachMember) {
  const Link early = link();
  auto entries = rig.post_many(255, 2000);
  const Link late = link();
  for (const Link* link : {&late, &early, &late}) {
    std::vector<Message> messages(entries.size());
    for (Message& message : messages) message = rig.start_send(*link, 2000);
    for (size_t i = 0; i < entries.size(); ++i) ASSERT_EQ(rig.sender_status(), IBV_WC_SUCCESS);
    for (size_t i = 0; i < entries.size(); ++i) rig.receive(entries[i], messages[i]);
    entries = rig.post_many(255, 2000);
  }
}

TEST_F(Connected, ArmedCqWakesTheProgram) {
  const Link link = this->link();
  for (int round = 0; round < 6; ++round) {
    const Entry entry = rig.post(100);
    check(ibv_req_notify_cq(rig.cq.get(), 0), "ibv_req_notify_cq");
    const Message message = rig.send(link, 100);
    next_cq_event(rig.channel.get());
    Rig::check_delivery(next_completion(rig.cq.get(), 0), entry, message);
  }
  rig.expect_quiet();
}

TEST_F(Connected, PeerThatHangsUpTakesNoEntry) {
  const Link staying = link();
  const Link leaving = link();
  const auto entries = rig.post_many(6, 100);
  rig.receive(entries[0], rig.send(leaving, 100));
  check(rdma_disconnect(switchboard.last_caller()), "rdma_disconnect");
  // On iWARP the kernel fails the other end itself.
  if (switchboard.context()->device->transport_type != IBV_TRANSPORT_IWARP) {
    set_state(leaving.member.get(), IBV_QPS_ERR);
  }
  if (!testing_native_srq()) rig.expect_event(IBV_EVENT_QP_LAST_WQE_REACHED, leaving.member.get());
  for (size_t i = 1; i < entries.size(); ++i) rig.receive(entries[i], rig.send(staying, 100));
}

TEST(IwarpBudget, RefusesTheMemberThatWouldNotFit) {
  const ScopedEnv budget("VERBSHIM_SRQ_FULL_BUDGET", "8M");
  const CapturedLog log;
  Rig rig({.memory = kMiB});
  rig.post_many(63, 8192);
  const uint64_t before = pinned_bytes();
  std::vector<Qp> members;
  std::error_code error;
  try {
    while (members.size() < 20) {
      members.push_back(make_qp(rig.device.pd(), {.send_cq = rig.cq.get(), .srq = rig.srq.get()}));
      to_init(members.back().get());
    }
  } catch (const std::system_error& refusal) {
    error = refusal.code();
  }
  EXPECT_TRUE(error == std::errc::not_enough_memory && log.mentions("srq_full_budget"));
  EXPECT_GE(members.size(), 4U);
  EXPECT_LE(pinned_bytes() - before, 9 * kMiB);
}

TEST(KernelVerbs, SendWithInvalidateRevokesAWindow) {
  Rig rig;
  const Handle<ibv_mw, ibv_dealloc_mw> window(
      check(ibv_alloc_mw(rig.device.pd(), IBV_MW_TYPE_2), "ibv_alloc_mw"));
  const Link link = rig.link();
  const Entry target = rig.inbox.take(64);
  ibv_send_wr bind{};
  bind.opcode = IBV_WR_BIND_MW;
  bind.send_flags = IBV_SEND_SIGNALED;
  bind.bind_mw = {window.get(),
                  ibv_inc_rkey(window->rkey),
                  {rig.inbox.buffer().mr(), target.sge.addr, 64, IBV_ACCESS_REMOTE_WRITE}};
  ibv_send_wr* bad = nullptr;
  check(ibv_post_send(link.member.get(), &bind, &bad), "binding");
  next_success(rig.cq.get());
  const uint32_t rkey = bind.bind_mw.rkey;
  const Send write{.opcode = IBV_WR_RDMA_WRITE, .remote_address = target.sge.addr, .rkey = rkey};
  check_payload(target.bytes, rig.send(link, 64, write).seed);

  const Entry entry = rig.post(100);
  const ibv_wc wc =
      rig.receive(entry, rig.send(link, 100, {.opcode = IBV_WR_SEND_WITH_INV, .immediate = rkey}));
  // Soft-RoCE passes on the kernel's flag for this, which has the value of IBV_WC_IP_CSUM_OK.
  EXPECT_NE(wc.wc_flags & (IBV_WC_WITH_INV | IBV_WC_IP_CSUM_OK), 0U);
  EXPECT_EQ(wc.invalidated_rkey, rkey);
  rig.start_send(link, 64, write);
  EXPECT_EQ(rig.sender_status(), IBV_WC_REM_ACCESS_ERR);
}

TEST(KernelVerbs, MemberJoinsAMulticastGroup) {
  Rig rig;
  const Link link = rig.link(IBV_QPT_UD);
  const ibv_gid group{.raw = {0xff, 0x0e, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 239, 1, 2, 3}};
  ASSERT_EQ(ibv_attach_mcast(link.member.get(), &group, 0), 0);
  ASSERT_EQ(ibv_destroy_qp(link.member.get()), EBUSY);
  rig.exchange(link);
  EXPECT_EQ(ibv_detach_mcast(link.member.get(), &group, 0), 0);
}

TEST(PinnedMemory, ThousandConnectionsShareFourThousandBuffers) {
  constexpr size_t kConnections = 1024;
  constexpr uint32_t kBuffers = 4096;
  constexpr uint32_t kSize = 8192;
  constexpr size_t kBurst = 64;
  const ScopedEnv budget("VERBSHIM_SRQ_BUDGET", "28M");
  const uint64_t at_start = pinned_bytes();
  {
    Rig rig({.depth = kBuffers, .memory = 33 * kMiB});
    const uint64_t programs_own = at_start + 2 * rig.inbox.buffer().size();
    uint64_t most = 0;
    const auto measure = [&] { most = std::max(most, pinned_bytes() - programs_own); };
    auto entries = rig.post_many(kBuffers, kSize);
    // Bursts deepen one member after another, from before most of the others have joined.
    std::vector<Link> links;
    for (size_t first = 0; first < kBuffers; first += kBurst) {
      links.push_back(rig.link_to({.srq = rig.srq.get(), .send_depth = 1}));
      std::array<Message, kBurst> messages{};
      for (Message& message : messages) message = rig.start_send(links.back(), 200);
      for (size_t i = 0; i < kBurst; ++i) {
        rig.receive(entries[first + i], messages[i]);
        next_success(rig.peer_cq.get());
      }
      measure();
    }
    // All 4,096 are posted again while the rest join, and each member takes four.
    entries = rig.post_many(kBuffers, kSize);
    while (links.size() < kConnections) {
      links.push_back(rig.link_to({.srq = rig.srq.get(), .send_depth = 1}));
    }
    measure();
    for (size_t i = 0; i < kBuffers; ++i) {
      rig.receive(entries[i], rig.send(links[i % kConnections], 100));
    }
    measure();
    for (const Link& link : links) {
      post_recv(rig.srq.get(), entries[0].id, entries[0].sge);
      rig.receive(entries[0], rig.send(link, kSize));
    }
    measure();
    std::printf("the plugin pinned at most %.1f MiB\n", static_cast<double>(most) / kMiB);
    EXPECT_GE(most, kConnections * kSize);
    EXPECT_LE(most, 32 * kMiB);
  }
  EXPECT_EQ(pinned_bytes(), at_start);
}

TEST(PinnedMemory, RunningOutFailsTheCallAndNamesTheLimit) {
  const ScopedLockLimit limit;
  const CapturedLog log;
  Rig rig({.memory = 3 * kMiB});
  const auto links = rig.links(2);
  const Entry entry = rig.inbox.take(2 * kMiB);
  limit.set(pinned_bytes() + kMiB);
  EXPECT_EQ(try_post_recv(rig.srq.get(), entry.id, {&entry.sge, 1}), ENOMEM);
  EXPECT_TRUE(log.mentions("ulimit -l"));
  limit.lift();
  post_recv(rig.srq.get(), entry.id, entry.sge);
  rig.receive(entry, rig.send(links[1], 2 * kMiB));
}

TEST(PinnedMemory, RunningOutFailsANewMemberAndSparesTheOthers) {
  const ScopedLockLimit limit;
  const CapturedLog log;
  Rig rig({.memory = 2 * kMiB});
  const Entry entry = rig.post(kMiB);
  const Link first = rig.link();
  limit.set(pinned_bytes() + kMiB / 2);
  EXPECT_THROW(rig.links(16), std::system_error);
  EXPECT_TRUE(log.mentions("ulimit -l"));
  rig.receive(entry, rig.send(first, kMiB));
}

}  // namespace
}  // namespace verbshim::test
