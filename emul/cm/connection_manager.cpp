#include "emul/cm/connection_manager.h"

#include <algorithm>

namespace verbshim {
namespace {

// When no step has begun for this long, the threads count as stuck in slow calls.
constexpr auto kMaxWait = 20ms;
constexpr auto kIdleLifetime = 200ms;

}  // namespace

void ConnectionManager::stop() {
  std::unique_lock guard(lock_);
  stopping_ = true;
  steps_.clear();
  changed_.notify_all();
  std::list<Worker> workers = std::move(workers_);
  guard.unlock();
  for (Worker& worker : workers) worker.thread.join();
}

void ConnectionManager::post(Key key, std::function<void()> step) {
  VERBSHIM_ASSERT(lock_.is_held());
  if (!stopping_) steps_.emplace_back(key, std::move(step));
  changed_.notify_all();
}

bool ConnectionManager::is_running(Key key) const {
  return std::any_of(running_.begin(), running_.end(),
                     [&](const Running& step) { return step.key == key; });
}

void ConnectionManager::run_now(Key key, const std::function<void()>& step) {
  VERBSHIM_ASSERT(lock_.is_held());
  changed_.wait(lock_, [&] { return !is_running(key); });
  const ScopeExit wake_others([this] { changed_.notify_all(); });
  Running running;
  running.key = key;
  running_.push_back(running);
  step();
}

std::list<ConnectionManager::Step>::iterator ConnectionManager::next_step() {
  return std::ranges::find_if(steps_, [this](const Step& step) { return !is_running(step.first); });
}

bool ConnectionManager::run_next_step() {
  const auto next = next_step();
  if (next == steps_.end()) return false;
  const Step step = std::move(*next);
  steps_.erase(next);
  last_start_ = Clock::now();
  run_now(step.first, step.second);
  return true;
}

void ConnectionManager::work(Worker& self) {
  pthread_setname_np(pthread_self(), "verbshim-cm");
  const Guard guard(lock_);
  for (bool has_work = true; has_work && !stopping_; --idle_workers_) {
    while (run_next_step()) {
    }
    ++idle_workers_;
    has_work = changed_.wait_for(lock_, kIdleLifetime,
                                 [this] { return stopping_ || next_step() != steps_.end(); });
  }
  self.has_ended = true;
}

Time ConnectionManager::supervise(Time now) {
  workers_.remove_if(
      [](Worker& worker) { return worker.has_ended && (worker.thread.join(), true); });
  if (steps_.empty()) return kNever;
  const bool one_will_come =
      idle_workers_ != 0 || (!workers_.empty() && now < last_start_ + kMaxWait);
  if (one_will_come || next_step() == steps_.end()) return now + kMaxWait;
  Worker& worker = workers_.emplace_back();
  try {
    worker.thread = std::thread([this, &worker] { work(worker); });
    last_start_ = now;
    return now + kMaxWait;
  } catch (const std::exception&) {
    // The process may have no more threads, so the caller does the work.
    workers_.pop_back();
    run_next_step();
    return now;
  }
}

}  // namespace verbshim
