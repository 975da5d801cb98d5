#pragma once

#include <atomic>
#include <mutex>

#include "common/error.h"

namespace verbshim {

// A mutex whose uncontended path is inline. pthread's costs a third of an empty poll's budget.
class Lock {
 public:
  bool try_lock() noexcept {
    int expected = kFree;
    if (!state_.compare_exchange_strong(expected, kHeld, std::memory_order_acquire)) return false;
    set_owner(pthread_self);
    return true;
  }

  void lock() noexcept {
    if (!try_lock()) [[unlikely]] {
      VERBSHIM_ASSERT(!is_held());
      wait();
      set_owner(pthread_self);
    }
  }

  void unlock() noexcept { unlock_returning(0); }

  // As the last act of a function, this needs no stack frame.
  int unlock_returning(int result) noexcept {
    VERBSHIM_ASSERT(is_held());
    set_owner([] { return pthread_t{}; });
    if (state_.fetch_sub(1, std::memory_order_release) != kHeld) [[unlikely]] {
      return wake(result);
    }
    return result;
  }

#ifdef VERBSHIM_CHECK_INVARIANTS
  // Whether this thread holds it. Only assertions may ask.
  [[nodiscard]] bool is_held() const {
    return owner_.load(std::memory_order_relaxed) == pthread_self();
  }

 private:
  void set_owner(auto thread) { owner_.store(thread(), std::memory_order_relaxed); }
  std::atomic<pthread_t> owner_{};
#else
  [[nodiscard]] bool is_held() const;

 private:
  static void set_owner(auto /*thread*/) {}
#endif
  static constexpr int kFree = 0;
  static constexpr int kHeld = 1;
  static constexpr int kContended = 2;
  // A waiter that wakes to find the lock taken again becomes its heir, and the next unlock hands it
  // over. Otherwise a poller on the same CPU could keep it waiting, and pay for a wake at each
  // unlock.
  static constexpr int kHasHeir = 4;
  static constexpr int kHandedOver = 8;

  [[gnu::cold]] void wait() noexcept;
  [[gnu::cold]] int wake(int result) noexcept;

  std::atomic<int> state_{kFree};
};

using Guard = std::lock_guard<Lock>;

// Lets go of a held lock for the length of a scope.
class Unlocked : NonCopyable {
 public:
  explicit Unlocked(Lock& lock) : lock_(lock) { lock.unlock(); }
  ~Unlocked() { lock_.lock(); }

 private:
  Lock& lock_;
};

// Guards the few process-wide registries. It is a leaf, and is held across fork() so that a child
// can open devices of its own.
Lock& process_lock();

// Grows by one in the child at each fork(). Objects made under another value are the parent's.
unsigned fork_generation();

// The process's one T, which is never destroyed, since verbs may be called during exit(). A forked
// child gets a new one.
template <typename T>
T& process_instance() {
  struct Instance {
    const Instance* parents;  // Or a leak checker would report it in a forked child.
    unsigned generation;
    T value{};
  };
  static Instance* current = nullptr;
  const Guard guard(process_lock());
  if (current == nullptr || current->generation != fork_generation()) {
    current = new Instance{current, fork_generation()};
  }
  return current->value;
}

}  // namespace verbshim
