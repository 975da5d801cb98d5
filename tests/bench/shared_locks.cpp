// Finds out whether one thread's data path can hold up another's. A tracer stops the first thread
// at every instruction that it runs in the plugin, and at each stop the second must post, send and
// receive a whole message. As a control, the same with one SRQ and CQ for both must get stuck.
#include <semaphore.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cinttypes>
#include <cstdio>
#include <fstream>
#include <thread>

#include "tests/fabric/processes.h"

// Replaces the vDSO's clock, which starts again whenever the kernel has ticked during a reading. A
// thread that is stepped slowly would never get out of it.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved.
extern "C" int clock_gettime(clockid_t clock, timespec* now) noexcept {
  return static_cast<int>(syscall(SYS_clock_gettime, clock, now));
}

namespace verbshim::test {
namespace {

constexpr uint32_t kDepth = 64;
constexpr uint32_t kSize = 64;
constexpr uint64_t kWarmUp = 256;
constexpr uint64_t kTracedMessages = 8;
constexpr int kControlPatienceMs = 1000;

struct Board {
  Milestone warm;
  std::atomic<uint64_t> stepped_messages;
  sem_t wanted;
  sem_t done;
};

struct Receiver {
  explicit Receiver(const Device& device)
      : buffer(device.pd(), kSize), cq(device.make_cq()), srq(device.make_srq(2 * kDepth)) {
    for (uint32_t i = 0; i < kDepth; ++i) post_recv(srq.get(), 0, buffer.sge());
  }

  Buffer buffer;
  Cq cq;
  Srq srq;
};

class Connection {
 public:
  Connection(const Device& device, Receiver& receiver)
      : receiver_(receiver),
        payload_(device.pd(), kSize),
        sends_(device.make_cq()),
        from_(make_qp(device.pd(), {.send_cq = sends_.get()})),
        to_(make_qp(device.pd(), {.send_cq = receiver.cq.get(), .srq = receiver.srq.get()})) {
    connect_pair(from_.get(), to_.get());
    for (uint64_t i = 0; i < kWarmUp; ++i) carry_message();
  }

  void carry_message() {
    try_completion(sends_.get());
    post_recv(receiver_.srq.get(), 0, receiver_.buffer.sge());
    post_send(from_.get(), {.sge = payload_.sge()});
    next_success(receiver_.cq.get());
    next_success(sends_.get());
  }

 private:
  Receiver& receiver_;
  Buffer payload_;
  Cq sends_;
  Qp from_;
  Qp to_;
};

[[noreturn]] void run_threads(Board& board, bool sharing) {
  const ScopedEnv emulated("VERBSHIM_SRQ", "always");
  const Device device;
  Receiver first(device);
  Receiver second(device);
  Connection stepped(device, first);
  Connection free_running(device, sharing ? first : second);
  const std::jthread other([&] {
    while (sem_wait(&board.wanted) == 0) {
      free_running.carry_message();
      sem_post(&board.done);
    }
  });
  for (board.warm.reach();; ++board.stepped_messages) stepped.carry_message();
}

// The plugin is preloaded, so a forked child has it at the same addresses.
std::pair<uint64_t, uint64_t> plugin_code() {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("r-xp") == std::string::npos || line.find("libverbshim") == std::string::npos) {
      continue;
    }
    return {std::stoull(line, nullptr, 16),
            std::stoull(line.substr(line.find('-') + 1), nullptr, 16)};
  }
  throw_error(ENOENT, "the preloaded plugin");
}

uint64_t step(pid_t thread, __ptrace_request request) {
  check(static_cast<int>(ptrace(request, thread, nullptr, nullptr)), "ptrace");
  int status = 0;
  if (waitpid(thread, &status, 0) < 0 || !WIFSTOPPED(status)) throw_error(ECHILD, "waitpid");
  // This file ends with the program counter, on every architecture.
  std::ifstream registers("/proc/" + std::to_string(thread) + "/syscall");
  std::string last;
  for (std::string word; registers >> word;) last = word;
  return std::stoull(last, nullptr, 16);
}

bool other_thread_moves(Board& board, int patience_ms) {
  sem_post(&board.wanted);
  timespec deadline{};
  clock_gettime(CLOCK_MONOTONIC, &deadline);
  deadline.tv_sec += patience_ms / 1000;
  return sem_clockwait(&board.done, CLOCK_MONOTONIC, &deadline) == 0;
}

struct Finding {
  uint64_t stops = 0;
  bool stuck = false;
};

Finding trace(bool sharing) {
  const auto [begin, end] = plugin_code();
  const Shared<Board> board;
  check(sem_init(&board->wanted, 1, 0), "sem_init");
  check(sem_init(&board->done, 1, 0), "sem_init");
  const Child child([&] { run_threads(*board, sharing); });
  board->warm.await();
  check(static_cast<int>(ptrace(PTRACE_SEIZE, child.pid(), nullptr, nullptr)), "ptrace");
  step(child.pid(), PTRACE_INTERRUPT);

  Finding finding;
  const uint64_t last = board->stepped_messages + kTracedMessages;
  while (board->stepped_messages <= last && !finding.stuck) {
    const uint64_t place = step(child.pid(), PTRACE_SINGLESTEP);
    if (place < begin || place >= end) continue;
    ++finding.stops;
    finding.stuck = !other_thread_moves(*board, sharing ? kControlPatienceMs : kPatienceMs);
  }
  return finding;
}

}  // namespace
}  // namespace verbshim::test

// Prints lines of arrangement,stops,stuck.
int main() try {
  const auto separate = verbshim::test::trace(false);
  std::printf("separate,%" PRIu64 ",%d\n", separate.stops, separate.stuck ? 1 : 0);
  const auto shared = verbshim::test::trace(true);
  std::printf("shared,%" PRIu64 ",%d\n", shared.stops, shared.stuck ? 1 : 0);
  return separate.stops != 0 && !separate.stuck && shared.stuck ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "bench_shared_locks: %s\n", error.what());
  return 2;
}
