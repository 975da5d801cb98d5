#pragma once

#include "emul/srq/member.h"

namespace verbshim {

// Finds out when a member has failed, and raises its LAST_WQE_REACHED once. The receive queue's
// lock guards it. The verbs that it needs can sleep, so the background thread makes those calls.
class QpErrorMonitor {
 public:
  // Called under the lock.
  class Listener {
   public:
    // Handles every completion that the device has made.
    virtual void drain_completions() = 0;
    virtual void refill(Member& member) = 0;
    virtual void member_failed(Member& member) = 0;
    // due() has become earlier.
    virtual void check_scheduled() = 0;

   protected:
    ~Listener() = default;
  };

  QpErrorMonitor(DeviceContext& ctx, Listener& listener) : ctx_(ctx), listener_(listener) {}

  // The member takes no more messages: its receives are being flushed, or it has none.
  void fail(Member& member);
  // A message could not be delivered, which fails its connection. `failure` is its completion.
  void reject(Member& member, const ibv_wc& failure);
  // The queue pair is in the error state, though no receive may be there to be flushed.
  void note_error(Member& member);
  // The device has refused a receive, as some do for a queue pair in the error state.
  void note_refusal(Member& member);
  // The program has seen an error that may date from before a reset, or be a moment ahead of the
  // queue pair's state.
  void suspect(Member& member);
  // Ends a rejection now, since the member is about to be reset or destroyed.
  void finish_rejection(ControlSection& section, Member& member);
  // The queue pair has been reset or destroyed.
  static void forget(Member& member);

  [[nodiscard]] Time due() const { return next_; }
  void check(ControlSection& section, Time now);

 private:
  void schedule(Member& member, Clock::duration delay);
  void examine(ControlSection& section, Member& member);
  void move_to_error(ControlSection& section, const Member& member) const;
  [[nodiscard]] bool seems_alive(ControlSection& section, const Member& member) const;

  DeviceContext& ctx_;
  Listener& listener_;
  List<Member, Monitored> scheduled_;
  List<Member, Monitored> overdue_;
  Time next_ = kNever;
};

}  // namespace verbshim
