#include "common/lock.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace verbshim {
namespace {

constinit Lock registries;
constinit std::atomic<unsigned> forks{0};

void futex(std::atomic<int>& word, int operation, int value) {
  const int saved_errno = errno;
  syscall(SYS_futex, &word, operation, value, nullptr, nullptr, 0);
  errno = saved_errno;
}

void watch_forks() {
  [[maybe_unused]] static const int installed =
      pthread_atfork([] { registries.lock(); }, [] { registries.unlock(); },
                     [] {
                       ++forks;
                       registries.unlock();
                     });
}

}  // namespace

void Lock::wait() noexcept {
  // Holders stay for well under a microsecond, so a short spin usually saves the system call.
  for (int spins = 0; spins < 200; ++spins) {
    int expected = kFree;
    if (state_.load(std::memory_order_relaxed) == kFree &&
        state_.compare_exchange_weak(expected, kHeld, std::memory_order_acquire)) {
      return;
    }
  }
  while (state_.exchange(kContended, std::memory_order_acquire) != kFree) {
    futex(state_, FUTEX_WAIT_PRIVATE, kContended);
  }
}

int Lock::wake(int result) noexcept {
  state_.store(kFree, std::memory_order_release);
  futex(state_, FUTEX_WAKE_PRIVATE, 1);
  return result;
}

Lock& process_lock() {
  watch_forks();
  return registries;
}

unsigned fork_generation() {
  watch_forks();
  return forks.load(std::memory_order_relaxed);
}

}  // namespace verbshim
