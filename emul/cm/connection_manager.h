#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <thread>

#include "common/clock.h"
#include "common/list.h"
#include "common/lock.h"

namespace verbshim {

// Owns the threads on which connections are made and destroyed, since those calls can sleep for
// minutes. The work comes in steps, each with the key of its connection. Steps with one key run one
// at a time and in order, and a slow one holds up no other key. The data lock that it is given
// guards it, and is held in every call and every step.
class ConnectionManager {
 public:
  using Key = uint64_t;

  explicit ConnectionManager(Lock& lock) : lock_(lock) {}
  // Drops the steps that have not begun, and waits for the threads. Called without the lock.
  void stop();

  // The step must not throw. supervise() must follow, unless this is called from a step.
  void post(Key key, std::function<void()> step);
  // Runs a step on this thread, ahead of any that are queued, once none with its key is running.
  void run_now(Key key, const std::function<void()>& step);
  [[nodiscard]] bool is_running(Key key) const;
  // Starts a thread if a step is waiting and none will come for it soon. The thread inherits the
  // caller's signal mask and CPUs. Returns when to call this again.
  Time supervise(Time now);

  // A step makes each call that may sleep through this, which lets go of the lock meanwhile.
  template <typename Call>
  auto unlocked(Call call) {
    const Unlocked unlocked(lock_);
    return call();
  }

 private:
  using Step = std::pair<Key, std::function<void()>>;
  struct Running : Link<Running> {
    Key key = 0;
  };
  struct Worker {
    std::thread thread;
    bool has_ended = false;
  };

  std::list<Step>::iterator next_step();
  bool run_next_step();
  void work(Worker& self);

  Lock& lock_;
  std::condition_variable_any changed_;
  std::list<Step> steps_;
  List<Running, Running> running_;
  std::list<Worker> workers_;  // Each ends when it has been idle for a while.
  unsigned idle_workers_ = 0;
  Time last_start_;  // Of a step or a thread.
  bool stopping_ = false;
};

}  // namespace verbshim
