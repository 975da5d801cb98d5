#pragma once

#include <vector>

#include "emul/completion_queue.h"
#include "emul/host.h"
#include "emul/reactor.h"

namespace verbshim {

// Something that turns completions on CQs of its own ("lanes") into the program's. Whoever polls
// one of the program's CQs drives it; when nobody does, the background thread takes over.
class Engine : public Watcher {
 public:
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  [[nodiscard]] Gate& gate() const { return gate_; }
  [[nodiscard]] Host& host() const { return host_; }

  // These run under the gate's lock.

  // Handles `count` completions in the gate's batch, all that follow them, and the chores.
  virtual void absorb(int count, Harvest& harvest) = 0;
  // Ends a poll of `cq` that found work here, and unlocks the gate. `work` is the count in the
  // gate's batch plus its chores. Does not throw.
  virtual int finish_poll(CompletionQueue& cq, int work, int count, ibv_wc* wc) = 0;
  // The program has polled a failed completion of this queue pair.
  virtual void note_failure(uint32_t /*qp_num*/) {}
  // A receive queue that this engine found empty has entries again.
  virtual void receives_posted() {}
  void progress();
  // As progress(), and raises the events that earlier armings have earned.
  void catch_up();
  // The program has armed this CQ, and may sleep now.
  void expect_sleep(const CompletionQueue& cq);
  // Whether the program wants only solicited events, and a lane would fire for any completion.
  [[nodiscard]] bool is_armed_too_widely() const;
  void narrow_lanes(ControlSection& section);

  // These take the gate's lock. An engine is driven through the CQs that it is attached to.
  void attach(CompletionQueue& cq, bool fills);
  void detach(CompletionQueue& cq, bool fills);

 protected:
  struct Lane {
    Owned<ibv_cq> cq;
    Arming armed = Arming::none;
    int room = 0;  // Entries that nothing has claimed yet.
  };

  explicit Engine(Host& host);
  ~Engine();

  // The most derived class calls stop() before it takes itself apart.
  void stop();

  // Starts background progress. Called without the lock, before add_lane().
  void start();
  // Needs no lock once start() has returned.
  [[nodiscard]] Owned<ibv_cq> create_lane(int entries) const;
  void add_lane(Owned<ibv_cq> cq, int entries);

  // The engine's other work on the background thread, under the lock. Returns when it is next due.
  virtual Time housekeep(Time /*now*/) { return kNever; }
  // The same with no lock held, for work that may sleep.
  virtual Time housekeep_unlocked(Time /*now*/) { return kNever; }
  // Whether only the device knows which of the messages on the lanes were solicited.
  [[nodiscard]] virtual bool solicited_is_hidden() const { return false; }
  // Makes a completion on the lane that absorb() ignores, to use up its arming. The result must
  // live until that has happened. Called without the lock.
  virtual Owned<ibv_qp> spend_arming(ibv_cq* /*lane*/) { return {}; }

  // Calls `take` with the size of each batch on the lanes, from the `count` in the gate's on. After
  // a while a flood is left to the background thread, if `may_stop` agrees.
  template <typename MayStop, typename Take>
  void walk_lanes(int count, MayStop may_stop, Take take);

  // Ends `dormant_`. Under the lock.
  void attach_deferred();

  // For when nothing can have arrived yet: a CQ may have been armed before the engine fed it.
  void inherit_arming(ControlSection& section);

  void wake_background() { reactor_->wake(*this); }

  Host& host_;
  Gate& gate_;
  Counters& counters_;
  Reactor* reactor_ = nullptr;
  int (*poll_lane_)(ibv_cq*, int, ibv_wc*) = host_.device.ops.poll_cq;
  // Whether the background thread may leave out a look while the program takes messages itself.
  bool may_skip_looks_ = false;
  // Pollers skip a dormant engine, which only the background thread drives.
  std::atomic<bool> dormant_{false};

 private:
  struct Filled {
    CompletionQueue* cq;
    unsigned users;
    unsigned deferred;  // Of those, the ones that the CQ does not know of yet.
  };

  void add_filled(CompletionQueue& cq);
  Time on_wake(Time now) final;
  Time on_timeout(Time now) final;
  Time take_over(Time now);
  bool take_events();
  [[nodiscard]] Arming wanted() const;
  bool arm_lanes();
  void announce_unsure();

  Lock starting_;  // Guards `reactor_` and `channel_` until they are set. Before the gate's lock.
  Owned<ibv_comp_channel> channel_;
  std::vector<Filled> filled_;
  Clock::duration tick_;
  uint64_t received_at_last_look_ = 0;
  int grace_ = 0;  // For so many more looks, the program counts as one that takes its own messages.
  Time skip_until_;  // Only the background thread uses it.
  bool serves_solicited_ = false;
  bool stopped_ = false;

 protected:
  std::vector<Lane> lanes_;  // After the channel, so that they go first.
};

template <typename MayStop, typename Take>
void Engine::walk_lanes(int count, MayStop may_stop, Take take) {
  constexpr int kMostBatches = 64;
  for (size_t lane = 0; lane < lanes_.size(); ++lane) {
    const auto poll = [&] {
      return gate_.poll(lanes_[lane].cq.get(), Gate::kBatch, gate_.batch.data());
    };
    if (lane != 0) count = poll();
    for (int batches = 1; count > 0; ++batches) {
      take(count);
      if (count < Gate::kBatch) break;
      // An armed lane does not fire for what it holds already, so somebody must come back.
      if (batches >= kMostBatches && may_stop()) {
        wake_background();
        break;
      }
      count = poll();
    }
  }
}

// Here, where Engine is complete, so that the hook can inline it.
inline int CompletionQueue::poll(ibv_cq* cq, int count, ibv_wc* wc) {
  const uintptr_t state = state_.load(std::memory_order_acquire);
  if ((state & kFlags) != 0) [[unlikely]] {
    return poll_generally(count, wc);
  }
  // An empty poll never needs these again, and storing them is cheaper than saving registers.
  CompletionQueue* volatile const self = this;
  volatile const int room = count;
  ibv_wc* volatile const out = wc;
  Gate& gate = *reinterpret_cast<Gate*>(state);
  if (const int found = vendor_poll_(cq, count, wc)) return self->after_vendor(found, room, out);
  gate.lock.lock();
  gate.polled = true;
  const int arrived = gate.poll(gate.lane, Gate::kBatch, gate.batch.data());
  const int work = arrived + gate.chores;
  if (work != 0) return gate.engine->finish_poll(*self, work, room, out);
  // Another thread may have held the lock and queued a completion since `state` was read.
  if (self->has(kQueued)) [[unlikely]] {
    return self->harvest_from(gate, 0, room, out);
  }
  return gate.lock.unlock_returning(0);
}

// Counts a queue pair as a user of one of the program's CQs.
class CqUse {
 public:
  CqUse(Engine& engine, CompletionQueue& cq, bool fills) : engine_(engine), cq_(cq), fills_(fills) {
    engine.attach(cq, fills);
  }
  ~CqUse() { engine_.detach(cq_, fills_); }
  CqUse(const CqUse&) = delete;
  CqUse& operator=(const CqUse&) = delete;

 private:
  Engine& engine_;
  CompletionQueue& cq_;
  bool fills_;
};

}  // namespace verbshim
