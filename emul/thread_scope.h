#pragma once

#include <utility>

namespace verbshim {

// Sets a flag of this thread's, one for each `Tag`, for the length of a scope.
template <typename Tag>
class ThreadScope {
 public:
  ThreadScope() : was_active_(std::exchange(flag(), true)) {}
  ~ThreadScope() { flag() = was_active_; }
  ThreadScope(const ThreadScope&) = delete;
  ThreadScope& operator=(const ThreadScope&) = delete;

  static bool is_active() { return flag(); }

 private:
  static bool& flag() {
    thread_local bool active = false;
    return active;
  }

  bool was_active_;
};

}  // namespace verbshim
