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
  // Ends a poll of `cq` that found work here, and unlocks the gate. Does not throw.
  virtual int finish_poll(CompletionQueue& cq, int arrived, int count, ibv_wc* wc);
  // The program has polled a failed completion of this queue pair.
  virtual void note_failure(uint32_t /*qp_num*/) {}
  // A receive queue that this engine found empty has entries again.
  virtual void receives_posted() {}
  void progress();
  // As progress(), and raises the events that earlier armings have earned.
  void catch_up();
  // The program has armed this CQ, and may sleep now.
  void expect_sleep(const CompletionQueue& cq);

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
  size_t add_lane(int entries);

  // The engine's other work on the background thread, under the lock. Returns when it is next due.
  virtual Time housekeep(Time /*now*/) { return kNever; }
  // Whether only the device knows which of the messages on the lanes were solicited.
  [[nodiscard]] virtual bool solicited_is_hidden() const { return false; }
  // Makes a completion on the lane that absorb() ignores, to use up its arming.
  virtual void spend_arming(Lane& /*lane*/) {}

  // Ends `dormant_`. Under the lock.
  void attach_deferred();

  void await_event();
  void wake_background() { reactor_->wake(*this); }

  Host& host_;
  Gate& gate_;
  Counters& counters_;
  Reactor* reactor_ = nullptr;
  // Pollers skip a dormant engine, which only the background thread drives.
  std::atomic<bool> dormant_{false};

 private:
  struct Filled {
    CompletionQueue* cq;
    unsigned users;
    unsigned deferred;  // Of those, the ones that the CQ does not know of yet.
  };

  Time on_wake(Time now) final;
  bool take_events();
  [[nodiscard]] Arming wanted() const;
  bool arm_lanes();
  void announce_unsure();

  Lock starting_;  // Guards `reactor_` and `channel_` until they are set. Before the gate's lock.
  Owned<ibv_comp_channel> channel_;
  std::vector<Filled> filled_;
  Clock::duration tick_;
  uint64_t received_at_last_look_ = 0;
  bool serves_solicited_ = false;
  bool stopped_ = false;

 protected:
  std::vector<Lane> lanes_;  // After the channel, so that they go first.
};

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
