#pragma once

#include <pthread.h>

#include <boost/core/noncopyable.hpp>
#include <utility>

namespace verbshim {

using NonCopyable = boost::noncopyable;

// Runs an action when its scope ends.
template <typename Action>
class ScopeExit : NonCopyable {
 public:
  explicit ScopeExit(Action action) : action_(std::move(action)) {}
  ~ScopeExit() { action_(); }

 private:
  Action action_;
};

// Programs cancel threads that are inside verbs. Unwinding from half-way through a change of state,
// or through a destructor, would damage or end the process, so such stretches hold this.
class NoCancel : NonCopyable {
 public:
  NoCancel() noexcept { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before_); }
  ~NoCancel() { pthread_setcancelstate(before_, nullptr); }

 private:
  int before_ = PTHREAD_CANCEL_ENABLE;
};

// Sets a flag of this thread's, one for each `Tag`, for the length of a scope.
template <typename Tag>
class ThreadScope : NonCopyable {
 public:
  ThreadScope() : was_active_(std::exchange(is_active_, true)) {}
  ~ThreadScope() { is_active_ = was_active_; }
  static bool is_active() { return is_active_; }

 private:
  static inline thread_local bool is_active_ = false;
  bool was_active_;
};

}  // namespace verbshim
