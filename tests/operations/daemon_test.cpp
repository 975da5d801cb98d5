// The plugin inside a daemon, in the guest: it needs two CPUs, and /dev/log for itself.

#include <gtest/gtest.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <syslog.h>
#include <unistd.h>

#include <algorithm>
#include <set>
#include <thread>

#include "common/descriptor.h"
#include "tests/support/support.h"

namespace verbshim::test {
namespace {

using Cpus = std::set<int>;

void pin_this_thread(const Cpus& cpus) {
  cpu_set_t mask{};
  for (const int cpu : cpus) CPU_SET(cpu, &mask);
  ASSERT_EQ(sched_setaffinity(0, sizeof(mask), &mask), 0);
}

// Empty if no thread has that name now.
Cpus cpus_of_thread(const std::string& name) {
  Cpus cpus;
  for (const ThreadState& thread : other_threads()) {
    cpu_set_t mask{};
    if (thread.name != name || sched_getaffinity(thread.id, sizeof(mask), &mask) != 0) continue;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (CPU_ISSET(cpu, &mask)) cpus.insert(cpu);
    }
  }
  return cpus;
}

// Another thread of the program's.
class PinnedThread : NonCopyable {
 public:
  PinnedThread(const Cpus& cpus, bool polls)
      : thread_([this, cpus, polls] {
          pin_this_thread(cpus);
          id_ = gettid();
          while (polls && !stopping_) {
          }
          stopping_.wait(false);
        }) {
    const auto is_ready = [&](const ThreadState& thread) {
      return thread.id == id_ && thread.sleeping != polls;
    };
    for (Deadline deadline; std::ranges::none_of(other_threads(), is_ready);) {
      deadline.pause("the thread to start");
    }
  }
  ~PinnedThread() {
    stopping_ = true;
    stopping_.notify_all();
    thread_.join();
  }

 private:
  std::atomic<pid_t> id_ = 0;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

// The program's main thread is pinned to CPU 0.
class Placement : public testing::Test {
 protected:
  void SetUp() override { pin_this_thread({0}); }
  void TearDown() override {
    for (Deadline deadline; !other_threads().empty();) deadline.pause("all threads to end");
  }

  // Also checks that a message arrives, and that the connection threads follow.
  static Cpus background_cpus() {
    const ScopedEnv reliable("VERBSHIM_RD", "require");
    const Device device;
    const Cq cq = device.make_cq();
    const Buffer buffer(device.pd(), 4096);
    const Ah ah = device.make_ah(device.gid());
    // A connection thread ends soon after its work, so each round makes work for one.
    Cpus connecting;
    for (Deadline deadline;; deadline.pause("a connection thread")) {
      const Qp qp = make_qp(device.pd(), {.type = IBV_QPT_UD, .send_cq = cq.get()});
      activate_ud(qp.get());
      post_recv(qp.get(), 0, buffer.sge());
      post_send(qp.get(), {.sge = buffer.sge(2048, 8), .ah = ah.get(), .qpn = qp->qp_num});
      next_success(cq.get());
      next_success(cq.get());
      connecting = cpus_of_thread("verbshim-cm");
      if (connecting.empty()) continue;
      EXPECT_EQ(cpus_of_thread("verbshim"), connecting);
      return connecting;
    }
  }
};

TEST_F(Placement, LeavesThePollersCpuForThatOfAnIdleThread) {
  const PinnedThread control({1}, false);
  EXPECT_EQ(background_cpus(), Cpus{1});
}

TEST_F(Placement, StaysWithinTheProgramsCpus) { EXPECT_EQ(background_cpus(), Cpus{0}); }

TEST_F(Placement, DoesNotJoinAnotherPoller) {
  const PinnedThread poller({1}, true);
  EXPECT_EQ(background_cpus(), Cpus{0});
}

TEST_F(Placement, InheritsWhenToldTo) {
  const ScopedEnv setting("VERBSHIM_THREAD_CPUS", "inherit");
  const PinnedThread control({0, 1}, false);
  EXPECT_EQ(background_cpus(), Cpus{0});
}

TEST_F(Placement, TakesTheListedCpus) {
  const ScopedEnv setting("VERBSHIM_THREAD_CPUS", "1,900-910");
  EXPECT_EQ(background_cpus(), Cpus{1});
}

TEST_F(Placement, WarnsOfCpusThatAreNotThere) {
  const ScopedEnv setting("VERBSHIM_THREAD_CPUS", "900");
  testing::internal::CaptureStderr();
  EXPECT_EQ(background_cpus(), Cpus{0});
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "cannot move to thread_cpus: none of them is online",
                      testing::internal::GetCapturedStderr());
}

void make_srqs(int count) {
  const ScopedEnv emulated("VERBSHIM_SRQ", "always");
  const ScopedEnv level("VERBSHIM_LOG", "info");
  const Device device;
  for (int i = 0; i < count; ++i) EXPECT_NE(device.make_srq(4), nullptr);
}

TEST(DaemonLog, GoesToSyslogBesideTheProgramsOwn) {
  const Descriptor listener(socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0));
  const sockaddr_un address{.sun_family = AF_UNIX, .sun_path = "/dev/log"};
  // This fails where a real daemon listens, before anything is sent.
  ASSERT_EQ(bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)), 0);
  const auto next_line = [&] {
    std::array<char, 1024> line{};
    recv(listener.get(), line.data(), line.size() - 1, 0);
    return std::string(line.data());
  };
  const ScopedEnv target("VERBSHIM_LOG_TO", "syslog");
  openlog("host", LOG_NDELAY, LOG_LOCAL3);
  setlogmask(LOG_UPTO(LOG_NOTICE));
  testing::internal::CaptureStderr();
  make_srqs(1);
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
  EXPECT_EQ(next_line(), "<14>verbshim[" + std::to_string(getpid()) + "]: daemon_tests: info: " +
                             default_device_name() + ": emulating an SRQ of 4 entries");
  syslog(LOG_INFO, "masked");
  syslog(LOG_NOTICE, "its own");
  const std::string own = next_line();
  EXPECT_TRUE(own.starts_with("<157>") && own.ends_with(" host: its own")) << own;
  closelog();

  ASSERT_EQ(unlink(address.sun_path), 0);
  testing::internal::CaptureStderr();
  make_srqs(1);
  EXPECT_PRED_FORMAT2(testing::IsSubstring,
                      "verbshim: info: ", testing::internal::GetCapturedStderr());
}

TEST(DaemonLog, CountsAFloodAndSaysSoAtExit) {
  testing::internal::CaptureStderr();
  const int status = run_in_child([] {
    const ScopedEnv reliable("VERBSHIM_RD", "require");
    const ScopedEnv native("VERBSHIM_SRQ", "off");
    const Device device;
    const Cq cq = device.make_cq();
    const Srq srq = device.make_srq(4);
    ibv_qp_init_attr attr = init_attr({.type = IBV_QPT_UD, .send_cq = cq.get(), .srq = srq.get()});
    for (int i = 0; i < 1000; ++i) {
      if (ibv_create_qp(device.pd(), &attr) != nullptr) throw std::logic_error("it was made");
    }
  });
  const std::string log = testing::internal::GetCapturedStderr();
  EXPECT_EQ(status, 0);
  EXPECT_EQ(std::ranges::count(log, '\n'), 11) << log;
  EXPECT_TRUE(log.ends_with("(the last of 990 that were counted)\n")) << log;
}

}  // namespace
}  // namespace verbshim::test
