// Living inside somebody else's process: progress, idleness, signals, threads, fork and exit.

#include "tests/verbs/process.h"

#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <csignal>
#include <thread>

#include "tests/verbs/rig.h"

namespace verbshim::test {
namespace {

TEST(SrqProgress, MessagesLandWhileTheProgramMakesNoCall) {
  Rig rig({.depth = 255});
  const auto links = rig.links(3);
  for (int round = 0; round < 2; ++round) {
    // The second round starts just after the program has been polling.
    const auto entries = rig.post_many(120, 100);
    std::vector<Message> messages(entries.size());
    for (Message& message : messages) message = rig.send(links[round], 100);
    for (size_t i = 0; i < entries.size(); ++i) rig.receive(entries[i], messages[i]);
  }
}

// Senders, pollers and posters on every thread at once, while members come and go.
class Crowd {
 public:
  static constexpr uint32_t kThreads = 4;
  static constexpr uint32_t kEach = 250;
  static constexpr uint32_t kLength = 96;

  void run() {
    const bool can_grow = !is_iwarp(rig_.device.context());
    std::vector<std::jthread> threads;
    for (uint32_t i = 0; i < kThreads; ++i) threads.emplace_back([this, i] { work(i); });
    while (running_ != 0) {
      rig_.link();
      const Buffer unrelated(rig_.device.pd(), 4096);
      check(rig_.resize(rig_.query().max_wr < 100 && can_grow ? 127 : 63), "ibv_modify_srq");
      sleep_ms(1);
    }
    for (const auto& count : deliveries_) ASSERT_EQ(count, 1);
  }

 private:
  void work(uint32_t thread) {
    EXPECT_NO_THROW(send_and_receive(thread));
    --running_;
  }

  void send_and_receive(uint32_t thread) {
    const Buffer source(rig_.peer.pd(), size_t{kEach} * kLength);
    uint32_t sent = 0;
    for (Deadline deadline(3 * kPatienceMs); received_ < deliveries_.size();) {
      if (sent < kEach) {
        const uint32_t seed = thread * kEach + sent;
        const size_t offset = size_t{sent} * kLength;
        fill_payload(source.bytes(offset, kLength), seed);
        const Send send{
            .sge = source.sge(offset, kLength), .opcode = IBV_WR_SEND_WITH_IMM, .immediate = seed};
        if (in_flight_ < kWindow && try_post_send(links_[thread].sender.get(), send) == 0) {
          ++sent;
          ++in_flight_;
        }
      }
      if (try_completion(rig_.peer_cq.get())) --in_flight_;
      if (!receive_one()) deadline.pause("the other threads' messages");
    }
  }

  bool receive_one() {
    const auto wc = try_completion(rig_.cq.get());
    if (!wc) return false;
    const Entry& entry = entries_.at(wc->wr_id - entries_[0].id);
    const uint32_t sender = links_.at(wc->imm_data / kEach).member->qp_num;
    Rig::check_delivery(*wc, entry, {wc->imm_data, kLength, 0, sender});
    ++deliveries_[wc->imm_data];
    post_recv(rig_.srq.get(), entry.id, entry.sge);
    ++received_;
    return true;
  }

  static constexpr int kWindow = 40;
  Rig rig_;
  const std::vector<Entry> entries_ = rig_.post_many(32, kLength);
  const std::vector<Link> links_ = rig_.links(kThreads, IBV_QPT_RC, kPatientSender);
  std::array<std::atomic<int>, size_t{kThreads} * kEach> deliveries_{};
  std::atomic<size_t> received_ = 0;
  std::atomic<int> in_flight_ = 0;
  std::atomic<uint32_t> running_ = kThreads;
};

TEST(SrqThreads, ShareOneQueueAndCq) { Crowd().run(); }

TEST(SrqThreads, EventDrivenReceiverMissesNoWakeUp) {
  constexpr size_t kMessages = 400;
  Rig rig({.depth = kMessages});
  const auto links = rig.links(2);
  const auto entries = rig.post_many(kMessages, 32);
  std::atomic<size_t> received = 0;
  const std::jthread sender([&] {
    // Each message races with the receiver going back to sleep.
    for (size_t i = 0; i < kMessages; ++i) {
      rig.send(links[i % 2], 32);
      for (Deadline deadline; received <= i;) {
        if (!deadline.wait()) return;
      }
    }
  });
  while (received < kMessages) {
    check(ibv_req_notify_cq(rig.cq.get(), 0), "ibv_req_notify_cq");
    while (const auto wc = try_completion(rig.cq.get())) {
      const size_t i = received;
      Rig::check_delivery(*wc, entries[i], {i + 1, 32, 0, links[i % 2].member->qp_num});
      ++received;
    }
    if (received < kMessages) next_cq_event(rig.channel.get());
  }
}

TEST(SrqFork, ChildThatExitsLeavesTheParentWorking) {
  Rig rig;
  const auto links = rig.links(2);
  rig.exchange(links[0]);
  EXPECT_EQ(run_in_child([] {}), 0);
  const Entry entry = rig.post(100);
  check(ibv_req_notify_cq(rig.cq.get(), 0), "ibv_req_notify_cq");
  const Message message = rig.send(links[1], 100);
  next_cq_event(rig.channel.get());
  rig.receive(entry, message);
}

TEST(KernelFork, ChildMakesItsOwnQueueAndExitsInMidTraffic) {
  Rig parent;
  const Link link = parent.link();
  parent.exchange(link);
  const auto child = [] {
    Rig rig;
    const auto links = rig.links(2);
    const Entry entry = rig.post(100);
    check(ibv_req_notify_cq(rig.cq.get(), 0), "ibv_req_notify_cq");
    const Message message = rig.send(links[0], 100);
    next_cq_event(rig.channel.get());
    rig.receive(entry, message);
    rig.post_many(50, 100);
    for (int i = 0; i < 50; ++i) rig.start_send(links[1], 100);
    std::exit(EXIT_SUCCESS);
  };
  EXPECT_EQ(run_in_child(child), 0);
  parent.exchange(link);
}

TEST(KernelFork, ChildThatClosesTheDeviceLeavesTheParentWorking) {
  Rig rig;
  const auto links = rig.links(2);
  rig.exchange(links[0]);
  const Entry entry = rig.post(100);
  EXPECT_EQ(run_in_child([&] { check(ibv_close_device(rig.device.context()), "closing"); }), 0);
  check(ibv_req_notify_cq(rig.cq.get(), 0), "ibv_req_notify_cq");
  const Message message = rig.send(links[1], 100);
  next_cq_event(rig.channel.get());
  rig.receive(entry, message);
}

TEST(KernelFork, DeviceClosesInMidTrafficWithItsObjectsOpen) {
  const auto child = [] {
    Rig rig;
    const auto links = rig.links(2);
    rig.post_many(60, 100);
    for (int i = 0; i < 60; ++i) rig.start_send(links[0], 100);
    check(ibv_close_device(rig.device.context()), "ibv_close_device");
    for (Deadline deadline; !plugin_threads().empty();) deadline.pause("the thread's end");
    std::exit(EXIT_SUCCESS);
  };
  EXPECT_EQ(run_in_child(child), 0);
}

TEST(EmulationThread, SleepsThroughIdleTime) {
  Rig rig;
  const auto links = rig.links(3);
  rig.post_many(10, 100);
  check(ibv_req_notify_cq(rig.cq.get(), 1), "ibv_req_notify_cq");
  rig.send(links[0], 100, {.flags = IBV_SEND_SIGNALED | IBV_SEND_SOLICITED});
  next_success(next_cq_event(rig.channel.get()));
  for (Deadline deadline;; deadline.pause("half a second without a wake-up")) {
    const auto before = plugin_threads();
    sleep_ms(500);
    const auto after = plugin_threads();
    ASSERT_TRUE(before.size() == 1 && after.size() == 1);
    if (after[0].sleeping && after[0].context_switches == before[0].context_switches) break;
  }
}

TEST(EmulationThread, BlocksEverySignalAndLeavesTheCallersMask) {
  sigset_t before{};
  sigset_t after{};
  pthread_sigmask(SIG_BLOCK, nullptr, &before);
  Rig rig;
  const Link link = rig.link();
  pthread_sigmask(SIG_BLOCK, nullptr, &after);
  for (Deadline deadline; plugin_threads().empty();) deadline.pause("the plugin's thread");
  const uint64_t blocked = plugin_threads().at(0).blocked_signals;
  for (const int signal : {SIGHUP, SIGINT, SIGTERM, SIGALRM, SIGUSR1, SIGCHLD, SIGPIPE, SIGPROF,
                           SIGIO, SIGWINCH, SIGRTMIN}) {
    EXPECT_TRUE((blocked >> (signal - 1) & 1) != 0) << signal;
    EXPECT_EQ(sigismember(&before, signal), sigismember(&after, signal));
  }
}

TEST(EmulationThread, EndsWithItsContext) {
  {
    Rig rig;
    rig.exchange(rig.link());
  }
  for (Deadline deadline; !plugin_threads().empty();) deadline.pause("the thread's end");
}

}  // namespace
}  // namespace verbshim::test
