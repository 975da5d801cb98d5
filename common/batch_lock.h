#pragma once

#include <semaphore.h>

#include <atomic>

#include "common/error.h"

namespace verbshim {

// The mutex that the extended verbs hold over a batch. Locking and unlocking each take one atomic
// instruction, which keeps the entry points free of a stack frame.
class BatchLock : NonCopyable {
 public:
  BatchLock() { sem_init(&turns_, 0, 0); }
  ~BatchLock() { sem_destroy(&turns_); }

  void lock() noexcept {
    if (!enter()) [[unlikely]] {
      await_turn();
    }
  }
  // After false the caller must call await_turn().
  bool enter() noexcept { return ++waiters_ == 0; }
  [[gnu::cold, gnu::noinline]] void await_turn() noexcept {
    const NoCancel no_cancel;
    while (sem_wait(&turns_) != 0) {
    }
  }

  int unlock_returning(int result) noexcept {
    if (--waiters_ >= 0) [[unlikely]] {
      return hand_over(result);
    }
    return result;
  }

 private:
  [[gnu::cold, gnu::noinline]] int hand_over(int result) noexcept {
    sem_post(&turns_);
    return result;
  }

  std::atomic<int> waiters_{-1};  // It is -1 while the lock is free.
  sem_t turns_{};
};

}  // namespace verbshim
