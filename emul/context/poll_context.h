#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstddef>

#include "common/lock.h"

namespace verbshim {

class Engine;

// The memory region that an engine last used. It is empty until then, and after any change.
struct MrCacheEntry {
  static constexpr uint64_t kNoKey = UINT64_MAX;

  uint64_t key = kNoKey;
  uint64_t iova = 0;
  uint64_t length = 0;
  std::byte* base = nullptr;

  [[nodiscard]] bool covers(uint64_t address, uint64_t bytes) const {
    uint64_t end = 0;
    return !__builtin_add_overflow(address - iova, bytes, &end) && end <= length;
  }
  // An implicit on-demand region has a null base.
  [[nodiscard]] std::byte* at(uint64_t address) const {
    return reinterpret_cast<std::byte*>(reinterpret_cast<uintptr_t>(base) + (address - iova));
  }
};

// An engine's lock and all that an empty poll touches. Poll contexts are reused and outlive their
// engines, so a poller needs no second lock to keep one alive: at worst it drives another engine.
struct alignas(64) PollContext {
  static constexpr int kBatch = 16;
  // These are the bits of `deferred`. They are added to a poll's count, so that one number tells
  // whether there is work, and how much.
  static constexpr int kDelayedAcks = 1 << 16;
  static constexpr int kMoreCqs = 1 << 17;  // The engine has internal CQs beyond the first.
  static int poll_nothing(ibv_cq* /*cq*/, int /*count*/, ibv_wc* /*wc*/) { return 0; }

  // The data lock, also called the pool's or the ReceiveQueue's lock after the engine that has it.
  Lock lock;            // Guards the engine, and the fields from `polled` to `batch`.
  bool polled = false;  // By the program, since the background thread's last tick.
  int deferred = 0;     // The work that a poll has even with no new completion.
  int (*poll)(ibv_cq*, int, ibv_wc*) = poll_nothing;
  ibv_cq* first_cq = nullptr;
  Engine* engine = nullptr;
  // A change of memory regions closes these two fast paths.
  MrCacheEntry mr_cache;
  uint32_t fast_post_sizes = 0;  // A post is fast while the SRQ holds 1 to this many WQEs.
  std::array<ibv_wc, kBatch> batch{};

  // Held through slow work that lets go of `lock` on the way. The data path does not wait for it.
  // It is taken before `lock`, and keeps the engine alive.
  Lock control;

  std::atomic<bool> taken{true};  // By an engine.
  PollContext* next = nullptr;    // Fixed once the poll context is published.

  void close_fast_paths() {
    mr_cache = {};
    fast_post_sizes = 0;
  }
};

// Holds both locks of a poll context, for work that changes an engine and has steps that may sleep.
class ControlSection {
 public:
  explicit ControlSection(PollContext& polling)
      : control_(polling.control), data_(polling.lock), polling_(polling) {}
  // The caller has taken the control lock.
  ControlSection(PollContext& polling, std::adopt_lock_t adopt)
      : control_(polling.control, adopt), data_(polling.lock), polling_(polling) {}

  // Runs a step that may sleep, while the data path goes on.
  template <typename Step>
  auto unlocked(Step step) {
    const Unlocked unlocked(polling_.lock);
    return step();
  }

 private:
  const NoCancel no_cancel_;
  const Guard control_;
  const Guard data_;
  PollContext& polling_;
};

// Owns all poll contexts of a device context. The list only grows, so walking it needs no lock.
class PollContexts : NonCopyable {
 public:
  PollContexts() = default;
  ~PollContexts() {
    for (PollContext* polling = first_.load(); polling != nullptr;)
      delete std::exchange(polling, polling->next);
  }

  PollContext& take() {
    for (PollContext* polling = first_.load(); polling != nullptr; polling = polling->next) {
      if (!polling->taken.exchange(true)) return *polling;
    }
    auto* polling = new PollContext;
    polling->next = first_.load();
    while (!first_.compare_exchange_weak(polling->next, polling)) {
    }
    return *polling;
  }

  // Returns once every engine has left whatever it was doing at the call. Engines read shared
  // tables only under their lock, so what was unlinked before may then be freed.
  void quiesce(void (*visit_engine)(PollContext&) = [](PollContext&) {}) const {
    for (PollContext* polling = first_.load(); polling != nullptr; polling = polling->next) {
      const Guard guard(polling->lock);
      if (polling->engine != nullptr) visit_engine(*polling);
      polling->close_fast_paths();
    }
  }

 private:
  std::atomic<PollContext*> first_{nullptr};
};

}  // namespace verbshim
