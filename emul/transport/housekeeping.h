#pragma once

#include <functional>
#include <random>

#include "common/clock.h"
#include "common/random.h"

namespace verbshim {

// Owns the time at which the background thread must next go over a pool's flows and connections.
// The pool's lock guards it.
class Housekeeping {
 public:
  explicit Housekeeping(std::function<void()> wake_thread) : wake_thread_(std::move(wake_thread)) {}

  // Asks for a pass as soon as possible.
  [[gnu::noinline]] void request() {
    if (std::exchange(due_, Time::min()) != Time::min() && !running_) wake_thread_();
  }
  // During a pass, asks for the next one.
  void schedule(Time time) { due_ = std::min(due_, time); }
  // Half to one and a half times `delay`, so that peers do not retry in step.
  Clock::duration jitter(Clock::duration delay) {
    return delay / 2 + delay * (random_() % 256) / 256;
  }

  // Returns when the next pass is due. If this one throws, it stays due.
  template <typename Pass>
  Time run_if_due(Time now, Pass pass) try {
    if (now < due_) return due_;
    running_ = true;
    const ScopeExit done([this] { running_ = false; });
    due_ = kNever;
    pass();
    return due_;
  } catch (const std::exception&) {
    due_ = Time::min();
    throw;
  }

 private:
  const std::function<void()> wake_thread_;
  std::minstd_rand random_{static_cast<uint32_t>(random_id())};
  Time due_ = kNever;
  bool running_ = false;
};

}  // namespace verbshim
