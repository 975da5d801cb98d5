#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <utility>

#include "emul/error.h"
#include "emul/lock.h"

namespace verbshim {

class Engine;

// The memory region that an engine last used. It is empty until then, and after any change.
struct Window {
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

// An engine's lock and all that an empty poll touches. Gates are reused and outlive their engines,
// so a poller needs no second lock to keep one alive: at worst it drives some other engine.
struct alignas(64) Gate {
  static constexpr int kBatch = 16;
  // Added to a poll's count, so that one number tells whether there is work, and how much.
  static constexpr int kChores = 1 << 16;
  static int poll_nothing(ibv_cq* /*cq*/, int /*count*/, ibv_wc* /*wc*/) { return 0; }

  Lock lock;  // Guards the fields below and all of the engine.
  bool polled = false;
  int chores = 0;  // kChores if the engine has work even with no new completion.
  int (*poll)(ibv_cq*, int, ibv_wc*) = poll_nothing;
  ibv_cq* lane = nullptr;
  Engine* engine = nullptr;
  // Short cuts that a change of memory regions closes.
  Window window;
  uint32_t fast_post_sizes = 0;  // A receive queue with 1 to this many entries just takes one more.
  std::array<ibv_wc, kBatch> batch{};

  // Held through slow work that lets go of `lock` on the way. The data path does not wait for it.
  // It is taken before `lock`, and keeps the engine alive.
  Lock control;

  std::atomic<bool> taken{true};
  Gate* next = nullptr;  // Fixed once the gate is published.

  void close_short_cuts() {
    window = {};
    fast_post_sizes = 0;
  }
};

// Holds both locks of a gate, for work that changes an engine and has steps that may sleep.
class ControlSection {
 public:
  explicit ControlSection(Gate& gate) : control_(gate.control), data_(gate.lock), gate_(gate) {}
  // The caller has taken the control lock.
  ControlSection(Gate& gate, std::adopt_lock_t adopt)
      : control_(gate.control, adopt), data_(gate.lock), gate_(gate) {}

  // Runs a step that may sleep, while the data path goes on.
  template <typename Step>
  auto unlocked(Step step) {
    const Unlocked unlocked(gate_.lock);
    return step();
  }

 private:
  const NoCancel no_cancel_;
  const Guard control_;
  const Guard data_;
  Gate& gate_;
};

// All gates of a context. The list only grows, so walking it needs no lock.
class Gates {
 public:
  Gates() = default;
  Gates(const Gates&) = delete;
  Gates& operator=(const Gates&) = delete;
  ~Gates() {
    for (Gate* gate = first_.load(); gate != nullptr;) delete std::exchange(gate, gate->next);
  }

  Gate& take() {
    for (Gate* gate = first_.load(); gate != nullptr; gate = gate->next) {
      if (!gate->taken.exchange(true)) return *gate;
    }
    auto* gate = new Gate;
    gate->next = first_.load();
    while (!first_.compare_exchange_weak(gate->next, gate)) {
    }
    return *gate;
  }

  // Returns once every engine has left whatever it was doing at the call. Engines read shared
  // tables only under their lock, so what was unlinked before may then be freed.
  void quiesce() const {
    quiesce([](Gate& /*gate*/) {});
  }
  template <typename Visit>
  void quiesce(Visit visit_engine) const {
    for (Gate* gate = first_.load(); gate != nullptr; gate = gate->next) {
      const Guard guard(gate->lock);
      if (gate->engine != nullptr) visit_engine(*gate);
      gate->close_short_cuts();
    }
  }

 private:
  std::atomic<Gate*> first_{nullptr};
};

}  // namespace verbshim
