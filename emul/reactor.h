#pragma once

#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "emul/descriptor.h"

namespace verbshim {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
inline constexpr Time kNever = Time::max();

class Watcher {
 public:
  // Runs on the background thread when a descriptor is readable or the time has come, and returns
  // the next such time.
  virtual Time on_wake(Time now) = 0;
  // Runs in its place if only the time has come.
  virtual Time on_timeout(Time now) { return on_wake(now); }

 protected:
  ~Watcher() = default;
};

// The process's one background thread. It exists only while something is watched.
class Reactor {
 public:
  static Reactor& instance();

  // add() and remove() may wait for the thread, so the caller holds no engine's lock.
  void add(Watcher& watcher);
  void remove(Watcher& watcher);

  // Closing a descriptor is not enough to end its watch, since a forked child may hold a copy.
  void watch(Watcher& watcher, int fd);
  // For a descriptor that is written and never read.
  void watch_edges(Watcher& watcher, int fd);
  void unwatch(int fd);
  void wake(Watcher& watcher);

 private:
  Reactor();
  void start();
  void run();
  int collect_due(Time now);
  void call_due();
  [[nodiscard]] bool inherited() const;

  const unsigned generation_;
  Descriptor epoll_;
  Descriptor interrupt_;

  std::mutex lifecycle_;  // Guards the thread and its count of users. Taken before `mutex_`.
  pthread_t thread_{};
  size_t users_ = 0;

  std::mutex mutex_;  // A leaf. Guards the fields below.
  std::condition_variable returned_;
  std::unordered_map<Watcher*, Time> deadlines_;
  std::vector<Watcher*> due_;
  Watcher* running_ = nullptr;
  bool stopping_ = false;
};

}  // namespace verbshim
