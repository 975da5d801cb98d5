#include "common/lock.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <memory>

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
                       // Its waiters have stayed in the parent.
                       std::construct_at(&registries);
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
  bool has_slept = false;
  bool is_heir = false;
  for (int state = state_.load(std::memory_order_relaxed);;) {
    if (state == kFree || (is_heir && (state & kHandedOver) != 0)) {
      if (state_.compare_exchange_weak(state, kContended, std::memory_order_acquire)) return;
      continue;
    }
    if (state <= kContended) {
      const int marked = has_slept ? kContended | kHasHeir : kContended;
      if (!state_.compare_exchange_weak(state, marked, std::memory_order_relaxed)) continue;
      state = marked;
      is_heir = has_slept;
    }
    futex(state_, FUTEX_WAIT_PRIVATE, state);
    has_slept = true;
    state = state_.load(std::memory_order_relaxed);
  }
}

int Lock::wake(int result) noexcept {
  int state = state_.load(std::memory_order_relaxed);
  while (!state_.compare_exchange_weak(state, (state & kHasHeir) != 0 ? kHandedOver : kFree,
                                       std::memory_order_release, std::memory_order_relaxed)) {
  }
  futex(state_, FUTEX_WAKE_PRIVATE, (state & kHasHeir) != 0 ? INT_MAX : 1);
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
