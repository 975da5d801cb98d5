#pragma once

#include "emul/srq/entry_demand.h"
#include "emul/srq/lender.h"
#include "emul/srq/srq_limits.h"

namespace verbshim {

// Applies the DepthPolicy to the members of one receive queue: it gives each a depth, watches for
// bursts, and moves depth to where the traffic is. The ReceiveQueue's lock guards it.
class DepthPlanner {
 public:
  DepthPlanner(const DeviceContext& ctx, const RecvWqeQueue& entries, const EntryDemand& demand,
               const Lender& lender, MemberTable& members, Counters& counters)
      : ctx_(ctx),
        entries_(entries),
        demand_(demand),
        lender_(lender),
        members_(members),
        counters_(counters) {}

  [[nodiscard]] const StagingLimits& limits() const { return limits_; }
  void set_limits(const StagingLimits& limits) { limits_ = limits; }
  [[nodiscard]] bool any_rationed() const { return rationed_count_ != 0; }

  // Follows a change of the member's state, of its peer or of the demand. Never takes away depth
  // that is still wanted.
  void grant(Member& member);
  // Returns whether any member's sender may not wait for its buffers.
  bool grant_all();
  // The buffers have another size, so the depth granted so far counts for nothing.
  void withdraw(Member& member) { set_depth(member, 0); }
  // Whether a demand of this depth would change what any member wants.
  [[nodiscard]] bool is_affected_by(uint32_t depth) const;

  // A member that uses up most of its depth in one pass over the internal CQs gets more.
  void begin_pass() { ++pass_; }
  void count_in_pass(Member& member);
  // A member with one buffer shows no burst, so it gets more when its messages come close together.
  // `number` counts the messages of all members.
  void note_message(Member& member, uint64_t number);

  // A member with one buffer runs dry at every message, and the fast path has no time to count
  // that. So the background thread counts it for the last member that had one.
  void sample_dryness(uint32_t last_qp_num);

  // Moves each member that had no burst since the last call towards its fair share.
  void review();
  // Optional memory could not be pinned. Members keep what they hold, and get no more for a while.
  void cut_unfilled(Time now);

 private:
  [[nodiscard]] uint32_t wanted(const Member& member) const;
  [[nodiscard]] DepthPolicy policy_for(const Member& member) const;
  void set_depth(Member& member, uint32_t depth);
  [[gnu::noinline]] void note_burst(Member& member);
  void deepen(Member& member);
  void warn_of_short_depth(const Member& member);

  const DeviceContext& ctx_;
  const RecvWqeQueue& entries_;
  const EntryDemand& demand_;
  const Lender& lender_;
  MemberTable& members_;
  Counters& counters_;
  StagingLimits limits_;
  uint64_t granted_bytes_ = 0;
  uint32_t rationed_count_ = 0;
  uint32_t pass_ = 0;
  uint64_t messages_at_sample_ = 0;
  bool starved_ = false;  // Since the last review, a burst has found no memory.
  bool frozen_ = false;   // No member is deepened until the time below.
  Time frozen_until_;
  std::chrono::seconds freeze_time_{1};
  bool warned_ = false;
};

}  // namespace verbshim
