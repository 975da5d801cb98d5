#include "emul/srq/staging_controller.h"

#include <cinttypes>

#include "common/log.h"

namespace verbshim {
namespace {

// A verb pins this much for senders that can wait, and leaves the rest to the background thread.
constexpr uint64_t kBytesPerCall = 4 << 20;
constexpr uint64_t kBytesPerWake = 2 << 20;
constexpr uint64_t kAllBytes = UINT64_MAX;

constexpr uint64_t kOverflowBytes = 1 << 20;
constexpr uint64_t kOverflowShare = 64;
constexpr uint64_t kWorthShrinking = 2 << 20;
constexpr uint32_t kMinLossyQueue = 256;
constexpr uint32_t kMaxLossyQueue = 4096;

constexpr auto kLimitsLifetime = 50ms;
constexpr auto kReviewInterval = 500ms;
constexpr auto kMaxObservationTime = 30min;
// A program that replaces a connection finds the buffers of the old one still there.
constexpr auto kTrimDelay = 1s;
constexpr auto kRetryInterval = 1s;

}  // namespace

StagingController::StagingController(DeviceContext& ctx, PollContext& polling, Counters& counters,
                                     const RecvWqeQueue& entries, MemberTable& members,
                                     const Lender& lender, Refiller& refiller)
    : ctx_(ctx),
      polling_(polling),
      messages_(counters.messages_received),
      shown_members_(counters.members),
      entries_(entries),
      members_(members),
      refiller_(refiller),
      planner_(ctx, entries, demand_, lender, members, counters),
      allocator_(ctx.device, counters.pinned_bytes),
      observation_time_(kReviewInterval) {}

void StagingController::measure_limits(ControlSection& section) {
  if (Clock::now() < measured_at_ + kLimitsLifetime) return;
  planner_.set_limits(
      staging_limits(section.unlocked(MemoryFacts::measure), ctx_.options.srq_budget));
  measured_at_ = Clock::now();
}

void StagingController::check_full_budget(uint64_t members, uint64_t depth, uint64_t size) const {
  if (!always_full_depth(ctx_.device, ctx_.options) || !entries_.is_shared() ||
      members * depth <= ctx_.options.srq_full_budget / std::max<uint64_t>(size, 1)) {
    return;
  }
  log(LogLevel::error,
      "%s: %" PRIu64 " queue pairs, each with %" PRIu64 " staged buffers of %" PRIu64
      " bytes, exceed srq_full_budget (%" PRIu64 " bytes); raise it, or make the SRQ shallower",
      ctx_.device.name(), members, depth, size, ctx_.options.srq_full_budget);
  fail(ENOMEM);
}

uint32_t StagingController::size_for(uint32_t length) const {
  const uint32_t size = allocator_.buffer_size();
  // Only UD members serve a queue pair's own queue, and their buffers have one size.
  if (!entries_.is_shared() || (size != 0 && length == demand_.current().length)) return size;
  StagingClaims others = StagingClaim::total();
  others.floors -= std::min(others.floors, uint64_t{size} * members_.count());
  const uint64_t needed =
      std::max(DepthPolicy(planner_.limits(), others).buffer_size(length, members_.count()),
               DepthPolicy::tight_size(ctx_.options.srq_min_buffer));
  if (needed <= size) {
    const bool shrinks = length < demand_.current().length && needed <= size / 2;
    return shrinks ? static_cast<uint32_t>(needed) : size;
  }
  // Steps of at least a quarter keep slowly growing entries from retiring the buffers each time.
  return static_cast<uint32_t>(std::max(needed, DepthPolicy::tight_size(uint64_t{size} / 4 * 5)));
}

void StagingController::resize(ControlSection& section, uint32_t size, uint32_t depth) {
  const uint64_t overflow =
      std::max<uint64_t>(std::min(kOverflowBytes, budget() / kOverflowShare), longest_ever_);
  const auto required = [&](const BouncePool& pool) {
    uint32_t count = 0;
    for (const Member& member : members_.all) {
      if (member.pool != &pool || member.state != Member::State::receiving) continue;
      count += member.rnr == RnrBehaviour::fatal ? std::min(depth, member.queue_size) : 1;
    }
    return count;
  };
  allocator_.resize(section, size, can_overflow() && overflow > size ? overflow : 0, required);
  for (Member& member : members_.all) {
    if (member.type == IBV_QPT_UD) continue;
    member.held_current = 0;
    planner_.withdraw(member);
  }
}

void StagingController::change(ControlSection& section, EntryDemand::Peak next) {
  changing_ = true;
  const ScopeExit done([this] { changing_ = false; });
  polling_.fast_post_sizes = 0;
  const EntryDemand::Peak before = demand_.current();
  if (next.length != before.length || before.depth == 0 || members_.count() != 0) {
    measure_limits(section);
  }
  const uint32_t size = size_for(next.length);
  const bool resized = size != allocator_.buffer_size();
  // How many short entries there once were says nothing about long ones.
  if (size > allocator_.buffer_size()) {
    next.depth = std::min(next.depth, entries_.outstanding() + 1);
  }
  check_full_budget(members_.count(), next.depth, size);
  if (resized) resize(section, size, next.depth);

  const bool affected = resized || planner_.is_affected_by(next.depth);
  demand_.set(next);
  longest_ever_ = std::max(longest_ever_, next.length);
  if (!affected) return;
  try {
    supply(section, planner_.grant_all() ? kAllBytes : kBytesPerCall);
  } catch (const std::exception&) {
    demand_.set({std::min(before.depth, next.depth), next.length});
    planner_.grant_all();
    throw;
  }
}

void StagingController::grow_for(ControlSection& section, uint32_t length) {
  const EntryDemand::Peak before = demand_.current();
  EntryDemand::Peak next{std::max(before.depth, entries_.outstanding() + 1),
                         std::max(before.length, length)};
  if (next == before) return;
  if (next.length > before.length && std::exchange(has_shrunk_, false)) {
    // This program's entries come and go, and each change of size is a risk and a cost.
    has_regrown_ = true;
    observation_time_ = std::min<Clock::duration>(8 * observation_time_, kMaxObservationTime);
  }
  // Depth that is granted cannot be taken back, so it is not granted in buffers that are too long.
  if (!has_regrown_ && std::has_single_bit(next.depth) && is_worth_shrinking() && may_shorten()) {
    demand_.observe(entries_);
    next.length = std::max(demand_.recent().length, length);
    demand_.set(before);
    has_shrunk_ = has_shrunk_ || next.length < before.length;
  }
  change(section, next);
}

void StagingController::lengthen(ControlSection& section, uint32_t length) {
  const EntryDemand::Peak now = demand_.current();
  if (length > now.length) change(section, {now.depth, length});
}

void StagingController::supply(ControlSection& section, uint64_t optional_bytes) {
  if (!allocator_.fill_orders(section, optional_bytes, budget())) {
    planner_.cut_unfilled(Clock::now());
  }
  refiller_.refill_awaiting();
  refiller_.refill_needy();
}

void StagingController::plan_queue(ControlSection& section, Member& member) {
  measure_limits(section);
  check_full_budget(members_.count() + 1, demand_.current().depth, allocator_.buffer_size());
  const uint32_t capacity = std::max(entries_.capacity(), 1U);
  uint32_t size = capacity;
  if (member.lossy()) {
    member.rnr = RnrBehaviour::drops;
    // An SRQ may yet be resized.
    size = std::clamp(capacity, entries_.is_shared() ? kMinLossyQueue : 1, kMaxLossyQueue);
  } else if (always_full_depth(ctx_.device, ctx_.options)) {
    member.rnr = RnrBehaviour::fatal;
  } else {
    size = DepthPolicy(planner_.limits(), StagingClaim::total())
               .queue_size(capacity, members_.count(), members_.wqes());
  }
  member.queue_size = std::min(size, max_queue_size(ctx_.device));
}

void StagingController::join(Member& member, ibv_pd* pd) {
  member.pool = &allocator_.join(pd, member.type);
  members_.add(member);
  if (entries_.is_shared()) shown_members_.add();
  member.update_claim();
  if (members_.count() == 2) planner_.grant_all();
}

void StagingController::leave(ControlSection& section, Member& member) {
  planner_.withdraw(member);
  members_.remove(member);
  if (entries_.is_shared()) shown_members_.subtract();
  member.claim.set({});
  if (members_.count() == 1) planner_.grant_all();
  next_trim_ = std::min(next_trim_, Clock::now() + kTrimDelay);
  allocator_.leave(section, *member.pool);
}

void StagingController::start(ControlSection& section, Member& member) {
  measure_limits(section);
  planner_.grant(member);
  supply(section, member.rnr == RnrBehaviour::retries ? kBytesPerCall : kAllBytes);
}

void StagingController::note_state(Member& member) {
  planner_.grant(member);
  refiller_.refill(member);
  next_trim_ = std::min(next_trim_, Clock::now() + kTrimDelay);
}

void StagingController::replan(ControlSection& section) {
  supply(section, planner_.grant_all() ? kAllBytes : kBytesPerCall);
}

bool StagingController::is_worth_shrinking() const {
  return allocator_.bytes() >= kWorthShrinking || planner_.any_rationed();
}

// Long entries may come back, and short buffers that are posted by then must cope with them.
bool StagingController::may_shorten() const {
  return can_overflow() || members_.count() == 1 || planner_.any_rationed();
}

bool StagingController::wants_review() const {
  return messages_.own() != messages_at_review_ && is_worth_shrinking();
}

void StagingController::review(ControlSection& section, Time now) {
  messages_at_review_ = messages_.own();
  next_review_ = now + kReviewInterval;
  next_trim_ = now;
  planner_.review();
  if (now < observed_until_) return;
  observed_until_ = now + observation_time_;
  EntryDemand::Peak next = demand_.recent();
  if (!may_shorten()) next.length = demand_.current().length;
  if (next.depth != 0 && next != demand_.current()) {
    has_shrunk_ = has_shrunk_ || next.length < demand_.current().length;
    change(section, next);
  }
  demand_.observe(entries_);
  polling_.fast_post_sizes = 0;
}

bool StagingController::has_work() const {
  return next_retry_ == kNever && (!members_.awaits_buffers.empty() || allocator_.has_shortfall() ||
                                   allocator_.has_empty_retired_chunk());
}

Time StagingController::due() const {
  if (has_work()) return {};
  return std::min({next_retry_, next_trim_, wants_review() ? next_review_ : kNever});
}

void StagingController::work(ControlSection& section, Time now) {
  next_retry_ = kNever;
  try {
    if (now >= next_review_ && wants_review()) review(section, now);
    if (allocator_.has_shortfall()) measure_limits(section);
    supply(section, kBytesPerWake);
  } catch (const std::exception&) {
    next_retry_ = now + kRetryInterval;
  }
  const bool spare = now >= next_trim_;
  if (spare) next_trim_ = kNever;
  if (spare || allocator_.has_empty_retired_chunk()) allocator_.trim(section, spare);
}

}  // namespace verbshim
