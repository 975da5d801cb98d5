#include "emul/srq/depth_planner.h"

#include "common/log.h"

namespace verbshim {
namespace {

constexpr uint32_t kDepthWhileLending = 16;
constexpr uint32_t kMaxSlack = 64;
constexpr uint64_t kBusyWithin = 256;
constexpr std::chrono::seconds kMaxFreezeTime{600};

// Rounded up, so that a program that fills its SRQ causes few rounds of grants.
uint32_t rounded(uint32_t depth) { return depth == 0 ? 0 : std::bit_ceil(depth); }

}  // namespace

uint32_t DepthPlanner::wanted(const Member& member) const {
  if (member.state != Member::State::receiving || member.pool->buffer_size() == 0) return 0;
  const bool retries = member.rnr == RnrBehaviour::retries;
  uint32_t depth = demand_.current().depth;
  if (retries && lender_.is_active()) {
    depth = std::min(depth, kDepthWhileLending);
  } else if (members_.count() == 1) {
    // A lone member takes the fast path only while it holds fewer buffers than there are entries.
    if (retries) depth -= std::min(depth / 8, kMaxSlack);
  } else if (member.rnr != RnrBehaviour::fatal) {
    depth = rounded(depth);
  }
  return std::min({depth, entries_.capacity(), member.queue_size, member.ceiling});
}

bool DepthPlanner::is_affected_by(uint32_t depth) const {
  const bool exact =
      members_.count() == 1 || lender_.is_active() || always_full_depth(ctx_.device, ctx_.options);
  return exact || rounded(depth) != rounded(demand_.current().depth);
}

DepthPolicy DepthPlanner::policy_for(const Member& member) const {
  StagingClaims others = StagingClaim::total();
  others.extra -= std::min(others.extra, member.claim.get().extra);
  return {limits_, others};
}

void DepthPlanner::set_depth(Member& member, uint32_t depth) {
  const uint64_t size = member.pool->buffer_size();
  const uint32_t most = wanted(member);
  // A queue pair's own queue is no SRQ, and is left out of the counters.
  if (entries_.is_shared()) {
    counters_.staged_depth.set(counters_.staged_depth.own() - member.depth + depth);
  }
  member.depth = depth;
  granted_bytes_ += depth * size - member.granted_bytes;
  member.granted_bytes = depth * size;
  const bool rationed = depth != 0 && depth < most;
  if (std::exchange(member.rationed, rationed) != rationed) {
    rationed ? ++rationed_count_ : --rationed_count_;
    if (entries_.is_shared()) counters_.rationed_members.set(rationed_count_);
  }
  member.may_deepen =
      rationed && depth == 1 && !frozen_ && policy_for(member).depth_after_burst(1, most, size) > 1;
  member.last_message = 0;
  member.fast_path_above = Member::kNoFastPath;
  member.update_order();
  member.update_claim();
  if (member.state == Member::State::receiving) members_.mark_for_refill(member);
}

void DepthPlanner::grant(Member& member) {
  const uint32_t most = wanted(member);
  if (most == 0) return set_depth(member, 0);
  const uint64_t size = member.pool->buffer_size();
  uint32_t depth = policy_for(member).first_depth(member.rnr, most, size);
  if (member.rnr == RnrBehaviour::gives_up) {
    const uint64_t limit = ctx_.options.srq_full_budget;
    const uint64_t left = limit - std::min(limit, granted_bytes_ - member.granted_bytes);
    depth = static_cast<uint32_t>(std::clamp<uint64_t>(left / size, 1, depth));
  }
  set_depth(member, std::clamp(member.depth, depth, most));
  if (member.rnr == RnrBehaviour::gives_up) warn_of_short_depth(member);
}

void DepthPlanner::warn_of_short_depth(const Member& member) {
  if (member.depth >= demand_.current().depth || std::exchange(warned_, true)) return;
  const bool queue_is_full = member.depth == member.queue_size;
  log(LogLevel::warn,
      "%s: queue pair %u has few retries, and %s only %u of its SRQ's %u receives, so a longer "
      "burst may fail it; use rnr_retry 7 and retry_cnt 1 or more, or %s",
      ctx_.device.name(), member.number,
      queue_is_full ? "its own receive queue holds" : "there is memory for", member.depth,
      demand_.current().depth,
      queue_is_full ? "set srq_depth = full" : "raise ulimit -l, srq_budget and srq_full_budget");
}

bool DepthPlanner::grant_all() {
  bool urgent = false;
  for (Member& member : members_.all) {
    grant(member);
    urgent = urgent || member.rnr != RnrBehaviour::retries;
  }
  return urgent;
}

void DepthPlanner::count_in_pass(Member& member) {
  if (std::exchange(member.pass, pass_) != pass_) member.burst = 0;
  if (4 * ++member.burst <= 3 * member.depth || member.depth == 1) return;
  note_burst(member);
}

// A member that gets no more depth goes on counting, to see whether the burst takes all of it.
void DepthPlanner::note_burst(Member& member) {
  const uint32_t depth = member.depth;
  member.had_burst = true;
  if (4 * (member.burst - 1) <= 3 * depth) deepen(member);
  if (member.rationed && member.depth == depth) {
    if (member.burst < depth) return;
    if (entries_.is_shared()) counters_.ran_dry.add();
  }
  member.burst = 0;
}

void DepthPlanner::sample_dryness(uint32_t last_qp_num) {
  const uint64_t messages = counters_.messages_received.own();
  if (std::exchange(messages_at_sample_, messages) == messages || !entries_.is_shared()) return;
  const Member* member = members_.find(last_qp_num);
  if (member != nullptr && member->rationed && member->depth == 1) counters_.ran_dry.add();
}

void DepthPlanner::note_message(Member& member, uint64_t number) {
  const uint64_t last = std::exchange(member.last_message, number);
  if (last == 0) return;
  if (number - last > kBusyWithin) {
    // Watching costs the fast path, so a quiet member is left alone until the next review.
    member.may_deepen = false;
    return;
  }
  member.had_burst = true;
  deepen(member);
}

void DepthPlanner::deepen(Member& member) {
  // A member that still waits for its last grant has not shown that it is too small.
  if (!member.rationed || frozen_ || List<Member, AwaitsBuffers>::holds(member)) return;
  const uint32_t most = wanted(member);
  if (most <= member.depth) return;
  const uint32_t depth =
      policy_for(member).depth_after_burst(member.depth, most, member.pool->buffer_size());
  starved_ = starved_ || depth == member.depth;
  if (depth != member.depth || member.may_deepen) set_depth(member, depth);
}

void DepthPlanner::review() {
  frozen_ = frozen_ && Clock::now() < frozen_until_;
  if (rationed_count_ == 0 || frozen_) return;
  const bool starved = std::exchange(starved_, false);
  for (Member& member : members_.all) {
    const bool had_burst = std::exchange(member.had_burst, false);
    const uint32_t most = wanted(member);
    if (most == 0) continue;
    if (member.rnr != RnrBehaviour::retries) {
      if (member.rationed) grant(member);
      continue;
    }
    const DepthPolicy policy = policy_for(member);
    const uint64_t size = member.pool->buffer_size();
    uint32_t depth = policy.depth_at_rest(member.depth, most, size);
    if (had_burst || !starved) depth = std::max(depth, member.depth);
    const bool may_deepen = depth == 1 && policy.depth_after_burst(1, most, size) > 1;
    if (depth != member.depth || may_deepen != member.may_deepen) set_depth(member, depth);
  }
}

void DepthPlanner::cut_unfilled(Time now) {
  frozen_ = true;
  frozen_until_ = now + freeze_time_;
  freeze_time_ = std::min(2 * freeze_time_, kMaxFreezeTime);
  for (Member& member : members_.all) {
    if (member.pool->shortfall().wanted == 0 || member.order.wanted == member.order.required) {
      continue;
    }
    const uint32_t cut =
        std::min(member.pool->shortfall().wanted, member.order.wanted - member.order.required);
    set_depth(member, member.depth - cut);
  }
}

}  // namespace verbshim
