#pragma once

#include "emul/progress/completion_queue.h"
#include "emul/progress/event_channel.h"

namespace verbshim {

// The base of a receive queue's BounceReceiver and of the Pool. It owns internal CQs, whose
// completions it turns into the program's. Whoever polls one of the program's CQs drives it; when
// nobody does, the background thread takes over. Its poll context's lock (the data lock) guards it,
// and is held in every call that does not say otherwise.
class Engine : public Watcher, NonCopyable {
 public:
  struct InternalCq {
    Owned<ibv_cq> cq;
    EventChannel* channel;  // The engine's own, or a standby device's.
    int (*poll)(ibv_cq*, int, ibv_wc*);
    Arming armed = Arming::none;
    int room = 0;      // Entries that no queue pair has claimed yet.
    int capacity = 0;  // Its room while no queue pair uses it.
  };

  [[nodiscard]] PollContext& polling() const { return polling_; }
  [[nodiscard]] DeviceContext& ctx() const { return ctx_; }
  [[nodiscard]] Counters& counters() const { return counters_; }

  // Handles `count` completions in the poll context's batch, all that follow, and deferred work.
  virtual void process(int count, PollOutput& output) = 0;
  // Ends a poll of `cq` that found work here, and releases the lock. `work` is the count in the
  // batch plus PollContext::deferred. Does not throw.
  virtual int finish_poll(CompletionQueue& cq, int work, int count, ibv_wc* wc) = 0;
  // The program has polled a failed completion of this queue pair.
  virtual void note_failure(uint32_t /*qp_num*/) {}
  // A receive queue that this engine found empty has entries again.
  virtual void receives_posted() {}
  // Handles the completions that have come. It leaves the rest of a flood to the background thread.
  void progress();
  // The same, and leaves none.
  void drain();
  // As progress(), and raises the events that earlier armings have earned.
  void catch_up();
  // The program has armed this CQ, and may sleep now.
  void expect_sleep(const CompletionQueue& cq);
  // Whether the program wants only solicited events, and an internal CQ would fire for any.
  [[nodiscard]] bool is_armed_too_widely() const;
  void narrow_arming(ControlSection& section);

  // The index of an internal CQ with room for so many completions; their count if there is none.
  // Here and below, `standby` is the channel of another device that the CQ is on.
  [[nodiscard]] size_t find_room(uint32_t entries, const EventChannel* standby = nullptr) const;
  std::vector<InternalCq>& internal_cqs() { return cqs_; }
  void add_internal_cq(Owned<ibv_cq> cq, int entries, EventChannel* standby = nullptr);
  // Follows a change of some CQ's room. Empty polls pass by a standby's that has no queue pair.
  void review_internal_cqs();

  // Makes the internal CQs report on the host's channel. The host has started and outlives this
  // engine, which has not started yet.
  void share_channel_of(const Engine& host) { hosts_channel_ = host.channel_; }

  // These need no lock, once start() has returned.
  [[nodiscard]] Owned<ibv_cq> create_internal_cq(int entries,
                                                 const EventChannel* standby = nullptr) const;
  void wake_background() { reactor_->wake(*this); }

  // These take the lock. A poll of an attached CQ drives the engine. `fills` says that the engine
  // also puts completions in it.
  void attach(CompletionQueue& cq, bool fills);
  void detach(CompletionQueue& cq, bool fills);

 protected:
  explicit Engine(DeviceContext& ctx);
  ~Engine();

  // These start and end background progress, and are called without the lock. The most derived
  // class calls stop() before its members are destroyed.
  void start();
  void stop();

  // The engine's other work on the background thread, called without the lock. Returns when it is
  // next due.
  virtual Time housekeep(Time now) = 0;
  // Whether only the device knows which of the messages on the internal CQs were solicited.
  [[nodiscard]] virtual bool solicited_is_hidden() const { return false; }
  // Makes a completion that process() ignores, to use up the CQ's arming. The result must live
  // until that has happened. Called without the lock.
  virtual Owned<ibv_qp> spend_arming(ibv_cq* /*internal*/) { return {}; }

  // Calls `take` with the size of each batch, beginning with the `count` in the poll context. After
  // a while a flood is left to the background thread, if `may_stop` agrees.
  template <typename MayStop, typename Take>
  void poll_internal_cqs(int count, MayStop may_stop, Take take);
  // Ends `dormant_`.
  void attach_deferred();
  // Follows an arming from before the engine fed the CQ. Nothing can have arrived yet.
  void inherit_arming(ControlSection& section);

  DeviceContext& ctx_;
  PollContext& polling_;
  Counters& counters_;
  Reactor* reactor_ = nullptr;
  int (*poll_cq_)(ibv_cq*, int, ibv_wc*) = ctx_.device.ops.poll_cq;
  // While this grows, the background thread may skip ticks: the program takes messages itself.
  const Counter* self_served_ = &counters_.messages_received;
  // Pollers skip a dormant engine, which only the background thread drives.
  std::atomic<bool> dormant_{false};

 private:
  // One of the program's CQs that this engine puts completions in.
  struct Filled {
    CompletionQueue* cq;
    unsigned users;     // Queue pairs.
    unsigned deferred;  // Those of them that joined while the engine was dormant.
  };

  void add_filled(CompletionQueue& cq);
  Time on_wake(Time now) final;
  Time on_timeout(Time now) final;
  Clock::duration take_over();
  bool take_events();
  [[nodiscard]] Arming wanted() const;
  bool arm_internal_cqs();
  void notify_if_maybe_solicited();

  Lock starting_;  // Guards `reactor_` and `channel_` until they are set. Before the data lock.
  std::optional<EventChannel> own_channel_;
  EventChannel* hosts_channel_ = nullptr;
  EventChannel* channel_ = nullptr;  // One of those two, once the engine has started.
  std::vector<Filled> filled_;
  Clock::duration tick_;  // The background thread's timer, while no event will wake it.
  uint64_t received_at_last_tick_ = 0;
  uint64_t served_at_last_tick_ = 0;
  uint64_t sent_at_last_tick_ = 0;
  int grace_ = 0;    // For so many more ticks, the program counts as taking its own messages.
  Time skip_until_;  // Only the background thread uses it.
  bool serves_solicited_ = false;  // The internal CQs are armed for solicited messages only.
  bool draining_ = false;
  bool stopped_ = false;

 protected:
  std::vector<InternalCq> cqs_;  // They follow the channel, so that they are destroyed first.
};

template <typename MayStop, typename Take>
void Engine::poll_internal_cqs(int count, MayStop may_stop, Take take) {
  constexpr int kMaxBatches = 64;
  for (size_t i = 0; i < cqs_.size(); ++i) {
    const auto poll = [&] {
      return cqs_[i].poll(cqs_[i].cq.get(), PollContext::kBatch, polling_.batch.data());
    };
    if (i != 0) count = poll();
    for (int batches = 1; count > 0; ++batches) {
      take(count);
      if (count < PollContext::kBatch) break;
      // An armed internal CQ does not fire for what it holds already, so somebody must come back.
      if (batches >= kMaxBatches && !draining_ && may_stop()) {
        wake_background();
        break;
      }
      count = poll();
    }
  }
}

// This is defined here, where Engine is complete, so that the hook can inline it.
inline int CompletionQueue::poll(ibv_cq* cq, int count, ibv_wc* wc) {
  const uintptr_t state = state_.load(std::memory_order_acquire);
  if ((state & kFlags) != 0) [[unlikely]] {
    return poll_generally(count, wc);
  }
  // An empty poll never needs these again, and storing them is cheaper than saving registers.
  CompletionQueue* volatile const self = this;
  volatile const int room = count;
  ibv_wc* volatile const out = wc;
  PollContext& polling = *reinterpret_cast<PollContext*>(state);
  if (const int found = vendor_poll_(cq, count, wc)) return self->after_vendor(found, room, out);
  polling.lock.lock();
  polling.polled = true;
  const int arrived = polling.poll(polling.first_cq, PollContext::kBatch, polling.batch.data());
  const int work = arrived + polling.deferred;
  if (work != 0) return polling.engine->finish_poll(*self, work, room, out);
  // Another thread may have held the lock and queued a completion since `state` was read.
  if (self->has(kQueued)) [[unlikely]] {
    return self->finish_poll(polling, 0, room, out);
  }
  return polling.lock.unlock_returning(0);
}

// Counts a queue pair as a user of one of the program's CQs.
class CqUse : NonCopyable {
 public:
  CqUse(Engine& engine, CompletionQueue& cq, bool fills) : engine_(engine), cq_(cq), fills_(fills) {
    engine.attach(cq, fills);
  }
  ~CqUse() { engine_.detach(cq_, fills_); }

 private:
  Engine& engine_;
  CompletionQueue& cq_;
  bool fills_;
};

}  // namespace verbshim
