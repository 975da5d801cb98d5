// How many receives each member holds, and of which kind.
#include <algorithm>

#include "emul/srq/receive_queue.h"

namespace verbshim {
namespace {

constexpr uint32_t kGrowthFactor = 4;
// First depths take at most this part of the budget, so that the rest can follow traffic.
constexpr uint64_t kFirstDepthShare = 4;
// All depth above the floors takes at most this part, which leaves room for members yet to come.
constexpr uint64_t kDepthShare = 2;
// Past its fair share a member holds at most this part of what is free, since a posted buffer
// cannot be taken back when the traffic moves on.
constexpr uint64_t kSurplusShare = 4;
constexpr uint32_t kBusyWithin = 256;
constexpr uint32_t kRefusalsPerReview = 256;

}  // namespace

uint64_t ReceiveQueue::pinned() const {
  uint64_t bytes = 0;
  for (const Staging& staging : stagings_) bytes += staging.bytes();
  return bytes;
}

void ReceiveQueue::plan(Member& member) {
  const bool receiving = member.state == Member::State::receiving;
  member.depth = receiving ? std::min(member.wanted, high_water_) : 0;
  member.steady_above = Member::kUnsteady;
  deepest_ = std::max(deepest_, member.wanted);
  if (member.posted < member.depth) note_hunger(member);
}

void ReceiveQueue::deepen(Member& member) {
  // Only a member that had all it wanted has shown that it wants too little.
  if (member.wanted >= member.ring || member.depth < member.wanted) return;
  if (member.depth == 1 && !comes_soon(member)) return;
  member.wanted = std::min(member.ring, member.wanted * kGrowthFactor);
  member.busy = true;
  deepened_ = true;
  plan(member);
}

uint64_t ReceiveQueue::allowance() const {
  return pin_failed_ ? 0 : budget_ - std::min(budget_, pinned());
}

void ReceiveQueue::hold(Member& member, Slot& slot) {
  slot.member = &member;
  member.slots.push_back(slot);
  if (++member.held > member.reserved) --lanes_[member.lane].room;
  if (member.held == 1) ++supplied_count_;
  staged_bytes_ += slot.sge.length;
}

void ReceiveQueue::release(Slot& slot) {
  Member& member = *slot.member;
  if (member.held-- > member.reserved) ++lanes_[member.lane].room;
  if (member.held == 0) --supplied_count_;
  staged_bytes_ -= slot.sge.length;
  if (staged_bytes_ < starved_until_) {
    starved_until_ = 0;
    unsettle_members();
  }
  List<Slot, Waiting>::remove(slot);
  if (!slot.loan) return member.staging->release(slot);
  List<Slot, Held>::remove(slot);
  free_loan_slots_.push_back(slot);
}

bool ReceiveQueue::post_slot(Member& member, Slot& slot) {
  member.steady_above = Member::kUnsteady;
  if (post_recv_(member.qp, &slot.wr, &refused_) == 0) {
    ++member.posted;
    return true;
  }
  // Some devices refuse a post to a queue pair in error. Otherwise the flush will tell, or, with
  // nothing posted, the member would be deaf for good and is better failed in the open.
  if (slot.loan) {
    slot.loan_open = false;
    --member.loans;
    entries_.give_back(*slot.loan);
    update_triggers();
  }
  release(slot);
  if (member.posted == 0) {
    move_to_error(member);
    fail_member(member);
  }
  return false;
}

void ReceiveQueue::recycle(Slot& slot) {
  Member& member = *slot.member;
  const bool reusable = !slot.loan && !lending_ && slot.sge.length == member.staging->buffer_size();
  if (!reusable || member.posted >= stock_limit(member)) {
    release(slot);
  } else if (!post_slot(member, slot)) {
    return;
  }
  restock_quietly(member);
  // Buffers only grow, so if the one held longest has today's size, all have.
  const bool steady = member.posted != 0 && member.posted <= member.depth && !lending_ &&
                      member.type != IBV_QPT_UD && member.slots.front().sge.length == buffer_size_;
  const bool may_deepen = member.posted == 1 && member.wanted == 1 && starved_until_ == 0;
  member.busy_within = may_deepen ? kBusyWithin : 0;
  await_next_message(member);
  member.steady_above =
      steady ? std::max(limit_, member_count_ > 1 ? 1 : member.posted) : Member::kUnsteady;
}

bool ReceiveQueue::stage_one(Member& member) {
  Staging& staging = *member.staging;
  if (staging.buffer_size() == 0) return false;
  const bool required = member.posted == 0 || needs_full_depth(member);
  Slot* slot = nullptr;
  if (required) {
    slot = staging.acquire(UINT64_MAX);
  } else if (deserves_more(member)) {
    try {
      slot = staging.acquire(allowance());
    } catch (const std::exception&) {
      pin_failed_ = true;
    }
  }
  if (slot == nullptr) {
    note_refusal(member);
    return false;
  }
  hold(member, *slot);
  return post_slot(member, *slot);
}

bool ReceiveQueue::deserves_more(const Member& member) const {
  const Lane& lane = lanes_[member.lane];
  // The last of a lane is kept for the floors of members yet to come.
  if (member.held >= member.reserved && lane.room <= lane.cq->cqe / 16) return false;
  // Spare buffers of a registration are no excuse: each member without one will need its floor.
  const uint64_t size = member.staging->buffer_size();
  const uint64_t committed = staged_bytes_ + (member_count_ - supplied_count_ + 1) * size;
  const uint64_t share = member.busy || member.lossy() ? kDepthShare : kFirstDepthShare;
  if (committed > budget_ ||
      (member_count_ > 1 && committed > member_count_ * size + budget_ / share)) {
    return false;
  }
  const uint64_t bytes = uint64_t{member.held} * size;
  return bytes < budget_ / member_count_ || bytes < allowance() / kSurplusShare;
}

void ReceiveQueue::note_refusal(Member& member) {
  member.wanted = member.posted;
  plan(member);
  if (member.busy && member.posted == 1) starved_until_ = staged_bytes_ - staged_bytes_ / 16;
  if (!member.busy || refusals_++ % std::max(kRefusalsPerReview, member_count_) != 0) return;
  // Members above their share give buffers up as messages bring them back.
  for (Member& other : members_) {
    const uint64_t share = budget_ / member_count_ / std::max(other.staging->buffer_size(), 1U);
    if (&other == &member || needs_full_depth(other) || other.wanted <= share) continue;
    other.wanted = std::max<uint64_t>({share, other.wanted / 2, 1});
    other.depth = std::min(other.depth, other.wanted);
    other.steady_above = Member::kUnsteady;
  }
}

bool ReceiveQueue::lendable(const Receive& receive) const {
  const Emulation lend = host_.options.srq_lend;
  if (lend == Emulation::off || shown_ == nullptr || receive.sge_count > loan_sge_) return false;
  // A staged buffer cannot choose its entry, so one entry out of reach means lending them all.
  return out_of_reach_ ||
         (lend == Emulation::always && receive.length >= host_.options.srq_lend_min);
}

bool ReceiveQueue::may_lend_to(const Member& member) const {
  // A loan behind staged buffers would be overtaken by younger entries.
  if (member.shown == nullptr || member.posted != member.loans || member.posted >= member.ring ||
      member.staging->pd->handle != pd_handle_ ||
      (member.held >= member.reserved && lanes_[member.lane].room <= 0)) {
    return false;
  }
  const uint32_t total = entries_.size() + entries_.loaned();
  if (out_of_reach_) return member.loans < std::max(total / member_count_, 1U);
  // Half stays behind, so that every connection can still be served.
  if (needs_full_depth(member) && member_count_ > 1) return false;
  return member.loans < total / (2 * member_count_);
}

bool ReceiveQueue::lend_one(Member& member) {
  if (free_loan_slots_.empty()) {
    auto loan = std::make_unique<Loan>();
    Slot& fresh = loan_slots_.emplace_back();
    fresh.loan = std::move(loan);
    free_loan_slots_.push_back(fresh);
  }
  Slot& slot = free_loan_slots_.pop_front();
  entries_.lend(*slot.loan);
  update_triggers();
  slot.loan_open = true;
  slot.wr = {.wr_id = reinterpret_cast<uintptr_t>(&slot),
             .next = nullptr,
             .sg_list = slot.loan->sges.data(),
             .num_sge = static_cast<int>(slot.loan->receive.sge_count)};
  ++member.loans;
  hold(member, slot);
  return post_slot(member, slot);
}

void ReceiveQueue::restock(Member& member) {
  while (member.state == Member::State::receiving && !entries_.empty()) {
    const Receive& oldest = entries_.front();
    if (lending_ && lendable(oldest)) {
      if (may_lend_to(member)) {
        if (!lend_one(member)) break;
        continue;
      }
      if (member.posted != 0 && !needs_full_depth(member)) break;
    }
    if (out_of_reach_ &&
        (member.posted != 0 || host_.regions.unreachable(oldest.sges(), oldest.sge_count))) {
      break;
    }
    if (member.posted >= member.depth || member.posted - member.loans >= stock_limit(member) ||
        !stage_one(member)) {
      break;
    }
  }
  const bool satisfied =
      member.state != Member::State::receiving || (!lending_ && member.posted >= member.depth);
  if (satisfied) {
    List<Member, Hungry>::remove(member);
  } else {
    note_hunger(member);
  }
}

// No call of the program's is there to fail; the next post tries again.
void ReceiveQueue::restock_quietly(Member& member) {
  try {
    restock(member);
  } catch (const std::exception&) {
    note_hunger(member);
  }
}

void ReceiveQueue::restock_hungry() {
  if (entries_.empty()) return;
  for (Member& member : hungry_) restock_quietly(member);
}

}  // namespace verbshim
