#pragma once

#include "emul/srq/bounce_allocator.h"
#include "emul/srq/depth_planner.h"
#include "emul/srq/refiller.h"

namespace verbshim {

// Makes the staging of one receive queue follow its entries, its members and the process's budget.
// The queue's lock guards it. Calls that take a ControlSection may sleep, with that lock let go.
class StagingController {
 public:
  StagingController(DeviceContext& ctx, PollContext& polling, Counters& counters,
                    const RecvWqeQueue& entries, MemberTable& members, const Lender& lender,
                    Refiller& refiller);

  DepthPlanner& planner() { return planner_; }
  [[nodiscard]] uint64_t budget() const { return planner_.limits().budget; }
  [[nodiscard]] bool can_overflow() const { return allocator_.can_overflow(); }

  // For posts.

  // Whether one more entry of this length needs no change.
  [[nodiscard]] bool covers(uint32_t length) const {
    return !changing_ && entries_.outstanding() < demand_.current().depth &&
           length <= demand_.current().length;
  }
  // Makes covers() true, or throws ENOMEM.
  void grow_for(ControlSection& section, uint32_t length);
  // Makes the buffers fit an entry that is posted already.
  void lengthen(ControlSection& section, uint32_t length);
  void note_post(uint32_t length) { demand_.note({entries_.outstanding(), length}); }
  // Posts within this need no call of the others.
  [[nodiscard]] EntryDemand::Peak unobserved() const {
    return changing_ ? EntryDemand::Peak{} : demand_.recent();
  }

  // For members.

  // Chooses the size of a new member's receive queue, or throws ENOMEM.
  void plan_queue(ControlSection& section, Member& member);
  void join(Member& member, ibv_pd* pd);
  void leave(ControlSection& section, Member& member);
  // Gives the member its depth and fills it. Throws ENOMEM if it cannot work.
  void start(ControlSection& section, Member& member);
  // The member takes no more receives, or takes them again.
  void note_state(Member& member);
  // The same as start(), for all members.
  void replan(ControlSection& section);

  // For the background thread.

  // Whether the data path has left work that should not wait.
  [[nodiscard]] bool has_work() const;
  [[nodiscard]] Time due() const;
  void work(ControlSection& section, Time now);

 private:
  void measure_limits(ControlSection& section);
  void check_full_budget(uint64_t members, uint64_t depth, uint64_t size) const;
  [[nodiscard]] uint32_t size_for(uint32_t length) const;
  void change(ControlSection& section, EntryDemand::Peak next);
  void resize(ControlSection& section, uint32_t size, uint32_t depth);
  void supply(ControlSection& section, uint64_t optional_bytes);
  [[nodiscard]] bool is_worth_shrinking() const;
  [[nodiscard]] bool may_shorten() const;
  [[nodiscard]] bool wants_review() const;
  void review(ControlSection& section, Time now);

  DeviceContext& ctx_;
  PollContext& polling_;
  const Counter& messages_;
  Counter& shown_members_;
  const RecvWqeQueue& entries_;
  MemberTable& members_;
  Refiller& refiller_;
  EntryDemand demand_;
  DepthPlanner planner_;
  BounceAllocator allocator_;

  bool changing_ = false;  // Posts wait for the control lock until the change is done.
  uint32_t longest_ever_ = 0;
  bool has_shrunk_ = false;  // And has not grown since.
  bool has_regrown_ = false;
  Clock::duration observation_time_;  // How long demand must stay low before staging follows.
  Time observed_until_;
  Time measured_at_;
  Time next_review_;
  uint64_t messages_at_review_ = 0;
  Time next_trim_ = kNever;
  Time next_retry_ = kNever;  // Set while memory that a member requires cannot be had.
};

}  // namespace verbshim
