// Programs that work on a device's own SRQ, with the peers and limits that they meet in use. Each
// must work on the emulated one with default settings.

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>

#include "tests/verbs/process.h"
#include "tests/verbs/rig.h"

namespace verbshim::test {
namespace {

// A stall for the RNR timer that rdma_cm leaves is 655 ms. $TEST_MAX_GAP_MS is for an idle machine.
double max_gap_ms() {
  const char* text = std::getenv("TEST_MAX_GAP_MS");
  return text != nullptr ? std::strtod(text, nullptr) : 600;
}

struct Retries {
  uint8_t transport = 0;
  uint8_t rnr = 0;
};

class Untuned : public testing::Test {
 protected:
  // Keeps a rig's SRQ full, and sends bursts that it has room for.
  class Traffic {
   public:
    Traffic(Untuned& test, Rig& rig, size_t entries, uint32_t entry_length)
        : test_(test), rig_(rig) {
      for (size_t i = 0; i < entries; ++i) posted_.push_back(rig.post(entry_length));
    }

    void burst(const Link& link, size_t count, uint32_t length = 200) {
      std::vector<Message> messages(count);
      double last = monotonic_seconds();
      // The program makes no other call while its peer sends.
      for (Message& message : messages) {
        message = rig_.start_send(link, length);
        test_.note_gap(last);
      }
      std::vector<ibv_wc> arrivals(count);
      for (ibv_wc& wc : arrivals) {
        wc = next_completion(rig_.cq.get());
        test_.note_gap(last);
      }
      for (size_t i = 0; i < count; ++i) {
        next_success(rig_.peer_cq.get());
        const Entry entry = posted_.front();
        posted_.pop_front();
        ASSERT_TRUE(arrivals[i].status == IBV_WC_SUCCESS && arrivals[i].wr_id == entry.id &&
                    arrivals[i].byte_len == length);
        check_payload(entry.bytes.first(length), messages[i].seed);
        post_recv(rig_.srq.get(), entry.id, entry.sge);
        posted_.push_back(entry);
      }
    }

   private:
    Untuned& test_;
    Rig& rig_;
    std::deque<Entry> posted_;
  };

  void TearDown() override {
    if (longest_gap_ == 0) return;
    std::printf("%s: the longest gap was %.0f ms\n",
                testing::UnitTest::GetInstance()->current_test_info()->name(), longest_gap_ * 1e3);
    EXPECT_LT(longest_gap_ * 1e3, max_gap_ms());
  }

  void bursts_through_cm(size_t connections, Retries retries, bool member_calls) {
    Switchboard switchboard;
    Rig rig({.depth = 511, .memory = 3 * kMiB, .context = switchboard.context()});
    Traffic traffic(*this, rig, 511, 4 * kKiB);
    rdma_conn_param parameters{};
    parameters.retry_count = retries.transport;
    parameters.rnr_retry_count = retries.rnr;
    std::vector<Link> links(connections);
    for (Link& link : links) link = rig.link_through(switchboard, parameters, member_calls);
    for (size_t i = 0; i < 16; ++i) traffic.burst(links[i % connections], 100);
  }

  // One process with several SRQs, each of 64 entries.
  void serve_from_many_srqs(size_t srqs, uint32_t length, size_t connections,
                            const std::function<void(const Rig&)>& then) {
    std::deque<Rig> rigs;
    std::deque<Traffic> traffic;
    std::deque<std::vector<Link>> links;
    for (size_t i = 0; i < srqs; ++i) {
      Rig& rig = rigs.emplace_back(RigSpec{
          .depth = 64, .memory = 64 * (length + size_t{64}), .peer_memory = size_t{16} * kKiB});
      traffic.emplace_back(*this, rig, 64, length);
      links.push_back(rig.links(connections));
    }
    for (size_t i = 0; i < srqs; ++i) {
      for (const Link& link : links[i]) traffic[i].burst(link, 16);
    }
    then(rigs.front());
  }

 private:
  void note_gap(double& last) {
    const double now = monotonic_seconds();
    longest_gap_ = std::max(longest_gap_, now - std::exchange(last, now));
  }

  double longest_gap_ = 0;
};

TEST_F(Untuned, BurstsMoveAmongConnectionsOfRdmaCm) {
  bursts_through_cm(8, {.transport = 7, .rnr = 7}, false);
}

TEST_F(Untuned, RetryCountOfRdmaCmIsLeftZero) {
  bursts_through_cm(8, {.transport = 7}, false);
  bursts_through_cm(8, {.transport = 7}, true);
}

TEST_F(Untuned, AllParametersAreLeftZero) {
  bursts_through_cm(8, {}, false);
  bursts_through_cm(8, {}, true);
}

TEST_F(Untuned, OneConnectionOfRdmaCmLeavesAllParametersZero) { bursts_through_cm(1, {}, false); }

TEST_F(Untuned, SendersConnectedByHandNeverRetry) {
  Rig rig({.depth = 511, .memory = 3 * kMiB});
  Traffic traffic(*this, rig, 511, 4 * kKiB);
  const auto links = rig.links(8, IBV_QPT_RC, LinkSpec{.rnr_retry = 0, .min_rnr_timer = 0});
  for (size_t i = 0; i < 16; ++i) traffic.burst(links[i % links.size()], 100);
}

TEST_F(Untuned, HundredsOfConnectionsShareLongEntries) {
  Switchboard switchboard;
  Rig rig({.depth = 127, .memory = 17 * kMiB, .context = switchboard.context()});
  Traffic traffic(*this, rig, 127, 128 * kKiB);
  std::vector<Link> links(300);
  // With no transport retry either, a sender on Soft-RoCE needs full depth, which is 4.7 GiB here.
  rdma_conn_param parameters{};
  parameters.retry_count = 1;
  for (Link& link : links) link = rig.link_through(switchboard, parameters);
  for (size_t i = 0; i < 20; ++i) traffic.burst(links[299 - i * 15], 32);
  traffic.burst(links.back(), 2, 128 * kKiB);
}

// Rationing would leave the later connections less than one burst.
TEST_F(Untuned, SendersWithNoRetryOfEitherKindShareLongEntries) {
  Switchboard switchboard;
  Rig rig({.depth = 63, .memory = 5 * kMiB, .context = switchboard.context()});
  Traffic traffic(*this, rig, 63, 64 * kKiB);
  std::vector<Link> links(48);
  for (Link& link : links) link = rig.link_through(switchboard);
  for (size_t i = 0; i < 8; ++i) traffic.burst(links[47 - i * 6], 60);
}

TEST_F(Untuned, ProgramReadsBackItsOwnRnrTimer) {
  const auto timer_of = [](const Link& link) {
    ibv_qp_attr attr{};
    ibv_qp_init_attr init{};
    check(ibv_query_qp(link.member.get(), &attr, IBV_QP_MIN_RNR_TIMER, &init), "ibv_query_qp");
    return attr.min_rnr_timer;
  };
  Switchboard switchboard;
  Rig rig({.context = switchboard.context()});
  EXPECT_EQ(timer_of(rig.link_through(switchboard)), 0);
  const Link link = rig.link(IBV_QPT_RC, LinkSpec{.min_rnr_timer = 12});
  EXPECT_EQ(timer_of(link), 12);
  ibv_qp_attr later{};
  later.min_rnr_timer = 20;
  check(ibv_modify_qp(link.member.get(), &later, IBV_QP_MIN_RNR_TIMER), "ibv_modify_qp");
  EXPECT_EQ(timer_of(link), 20);
}

// Pages that are PROT_NONE once registered stand in for a GPU's memory.
TEST_F(Untuned, EntriesLieWhereTheCpuCannotReach) {
  for (const size_t members : {1, 4}) {
    Rig rig;
    const auto links = rig.links(members);
    const Buffer memory(rig.device.pd(), size_t{32} * 4096);
    check(mprotect(memory.data(), memory.size(), PROT_NONE), "mprotect");
    for (uint64_t i = 0; i < 32; ++i) post_recv(rig.srq.get(), i, memory.sge(i * 4096, 4096));
    std::vector<Message> messages;
    for (size_t first = 0; first < 32; first += 8) {
      check(ibv_req_notify_cq(rig.cq.get(), 0), "ibv_req_notify_cq");
      for (uint32_t i = 0; i < 8; ++i) {
        messages.push_back(rig.send(links[first / 8 % members], 4096 - i));
      }
      next_cq_event(rig.channel.get());
      for (size_t i = first; i < first + 8; ++i) ASSERT_EQ(next_success(rig.cq.get()).wr_id, i);
    }
    check(mprotect(memory.data(), memory.size(), PROT_READ), "mprotect");
    for (size_t i = 0; i < 32; ++i) {
      check_payload(memory.bytes(i * 4096, messages[i].length), messages[i].seed);
    }
  }
}

TEST_F(Untuned, SixteenSrqsFitTheDefaultLockLimit) {
  const ScopedLockLimit limit;
  limit.set(8 * kMiB);
  serve_from_many_srqs(16, 4 * kKiB, 4, [](const Rig&) { EXPECT_LE(pinned_bytes(), 8 * kMiB); });
}

TEST_F(Untuned, StagingLeavesRoomForTheProgramsRegions) {
  const ScopedLockLimit limit;
  limit.set(64 * kMiB);
  serve_from_many_srqs(4, 64 * kKiB, 32,
                       [](const Rig& rig) { EXPECT_NO_THROW(Buffer(rig.device.pd(), 16 * kMiB)); });
}

TEST_F(Untuned, OneLongEntryDoesNotPinMemoryForGood) {
  Rig rig({.memory = 5 * kMiB});
  const uint64_t programs_own = pinned_bytes();
  const auto links = rig.links(64);
  rig.exchange(links[0], 4 * kMiB);
  Traffic traffic(*this, rig, 63, 4 * kKiB);
  for (const Link& link : links) traffic.burst(link, 4);
  // Each member's full depth of 8 KiB buffers is 32 MiB in all.
  for (Deadline deadline; pinned_bytes() - programs_own > 40 * kMiB;) deadline.pause("unpinning");
  std::printf("after one long entry the plugin pinned at most %.1f MiB\n",
              static_cast<double>(pinned_bytes() - programs_own) / kMiB);
  // Long entries may come back.
  for (size_t i = 0; i < 63; ++i) rig.send(links[1], 100);
  for (size_t i = 0; i < 63; ++i) next_success(rig.cq.get());
  rig.exchange(links[2], 4 * kMiB);
}

TEST_F(Untuned, OnePollFindsTheMessageBeforeAFlag) {
  Rig rig;
  const auto links = rig.links(2);
  for (int round = 0; round < 1500; ++round) {
    const Entry entry = rig.post(100);
    const Entry flag = rig.inbox.take(8);
    // A program that has paused finds the background thread at work on the same message.
    if (round % 10 == 0) sleep_ms(round % 100 == 0 ? 20 : 2);
    const Message message = rig.start_send(links[round % 2], 100, {.flags = 0});
    const Message write = rig.start_send(links[round % 2], 8,
                                         {.opcode = IBV_WR_RDMA_WRITE,
                                          .remote_address = flag.sge.addr,
                                          .rkey = rig.inbox.buffer().rkey()});
    for (Deadline deadline; !is_payload(flag.bytes, write.seed);) deadline.pause("the flag");
    ibv_wc wc{};
    ASSERT_EQ(ibv_poll_cq(rig.cq.get(), 1, &wc), 1) << "round " << round;
    Rig::check_delivery(wc, entry, message);
    next_success(rig.peer_cq.get());
  }
}

}  // namespace
}  // namespace verbshim::test
