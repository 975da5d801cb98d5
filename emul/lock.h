#pragma once

#include <atomic>
#include <mutex>

namespace verbshim {

// A mutex whose uncontended path is inline. pthread's costs a third of an empty poll's budget.
class Lock {
 public:
  bool try_lock() noexcept {
    int expected = kFree;
    return state_.compare_exchange_strong(expected, kHeld, std::memory_order_acquire);
  }

  void lock() noexcept {
    if (!try_lock()) [[unlikely]] {
      wait();
    }
  }

  void unlock() noexcept { unlock_returning(0); }

  // As the last act of a function, this needs no stack frame.
  int unlock_returning(int result) noexcept {
    if (state_.fetch_sub(1, std::memory_order_release) != kHeld) [[unlikely]] {
      return wake(result);
    }
    return result;
  }

 private:
  static constexpr int kFree = 0;
  static constexpr int kHeld = 1;
  static constexpr int kContended = 2;

  [[gnu::cold]] void wait() noexcept;
  [[gnu::cold]] int wake(int result) noexcept;

  std::atomic<int> state_{kFree};
};

using Guard = std::lock_guard<Lock>;

// Lets go of a held lock for the length of a scope.
class Unlocked {
 public:
  explicit Unlocked(Lock& lock) : lock_(lock) { lock.unlock(); }
  ~Unlocked() { lock_.lock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;

 private:
  Lock& lock_;
};

// Guards the few process-wide registries. It is a leaf, and is held across fork() so that a child
// can open devices of its own.
Lock& process_lock();

// Grows by one in the child at each fork(). Objects made under another value are the parent's.
unsigned fork_generation();

}  // namespace verbshim
