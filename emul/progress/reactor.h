#pragma once

#include <boost/heap/d_ary_heap.hpp>
#include <condition_variable>
#include <thread>
#include <unordered_map>

#include "common/clock.h"
#include "common/descriptor.h"
#include "common/lock.h"

namespace verbshim {

// Whatever the background thread serves.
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

// The process's background thread, which owns the epoll descriptor and the timers. It exists only
// while something is watched. It starts the plugin's other threads, which inherit its CPUs.
class Reactor {
 public:
  static Reactor& instance() { return process_instance<Reactor>(); }

  // add() and remove() may wait for the thread, so the caller holds no engine's lock.
  void add(Watcher& watcher);
  void remove(Watcher& watcher);

  // A descriptor that is written and never read needs `on_edges`.
  void watch(Watcher& watcher, int fd, bool on_edges = false);
  // Closing a descriptor is not enough to end its watch, since a forked child may hold a copy.
  void unwatch(int fd);
  void wake(Watcher& watcher);

 private:
  struct Deadline {
    Time time;
    Watcher* watcher;
    bool was_woken;  // By a descriptor or wake(), at `time`.
    bool operator>(const Deadline& other) const { return time > other.time; }
  };
  using Deadlines =
      boost::heap::d_ary_heap<Deadline, boost::heap::arity<2>, boost::heap::mutable_<true>,
                              boost::heap::compare<std::greater<>>>;

  void start();
  void run();
  bool mark_woken(Watcher* watcher);
  int call_due();
  [[nodiscard]] bool inherited() const { return generation_ != fork_generation(); }

  const unsigned generation_ = fork_generation();
  Descriptor epoll_;
  Descriptor interrupt_;

  std::mutex lifecycle_;  // Guards the thread and its count of users. Taken before `mutex_`.
  std::thread thread_;
  size_t users_ = 0;

  std::mutex mutex_;  // A leaf. Guards the fields below.
  std::condition_variable returned_;
  Deadlines deadlines_;  // One for each watcher, the earliest on top.
  std::unordered_map<Watcher*, Deadlines::handle_type> watchers_;
  Watcher* running_ = nullptr;
  bool stopping_ = false;
};

}  // namespace verbshim
