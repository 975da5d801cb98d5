#include "emul/srq/refiller.h"

namespace verbshim {
namespace {

bool is_current(const Slot& slot) { return slot.chunk != nullptr && !slot.chunk->retired; }

bool takes_receives(const Member& member) {
  return member.state == Member::State::receiving && !member.rejecting;
}

bool is_below_depth(const Member& member) {
  return member.posted < member.depth && member.held_current < member.depth;
}

void count_in(Member& member, Slot& slot) {
  slot.member = &member;
  member.slots.push_back(slot);
  ++member.held;
  if (is_current(slot)) ++member.held_current;
}

void count_out(Member& member, const Slot& slot) {
  --member.held;
  if (is_current(slot)) --member.held_current;
}

}  // namespace

// A lone member never holds more buffers than there are entries, so its sender meets an empty SRQ
// exactly as on hardware, and each buffer fits the entry that it will take.
bool Refiller::has_entry_for(const Member& member) const {
  return entries_.size() > (members_.count() == 1 ? member.posted - member.loans : 0);
}

void Refiller::release(Slot& slot) {
  Member& member = *slot.member;
  member.fast_path_above = Member::kNoFastPath;
  if (!slot.stale) count_out(member, slot);
  member.held_bytes -= slot.size();
  List<Slot, Waiting>::remove(slot);
  if (slot.loan) return lender_.release(slot);
  member.pool->release(slot);
  member.update_order();
}

bool Refiller::post(Member& member, Slot& slot) {
  if (post_recv_(member.qp, &slot.wr, &refused_) == 0) {
    ++member.posted;
    return true;
  }
  lender_.take_back(slot);
  release(slot);
  monitor_.note_refusal(member);
  return false;
}

[[gnu::noinline]] void Refiller::retry_repost(Slot& slot) noexcept try {
  --slot.member->posted;
  recycle(slot);
} catch (const std::exception&) {
  // Only the event of a member that has failed can be lost here.
}

void Refiller::repost_chain(Slot& first) {
  ibv_recv_wr* refused = &first.wr;  // Some providers leave it unset.
  if (post_recv_(first.member->qp, &first.wr, &refused) == 0) refused = nullptr;
  for (ibv_recv_wr* wr = &first.wr; wr != nullptr;) {
    ibv_recv_wr* const next = std::exchange(wr->next, nullptr);
    if (wr == refused) {
      retry_repost(*reinterpret_cast<Slot*>(wr->wr_id));
      refused = next;
    }
    wr = next;
  }
}

void Refiller::recycle(Slot& slot) {
  Member& member = *slot.member;
  if (is_current(slot) && !lender_.is_active() && takes_receives(member) &&
      member.posted < member.depth && member.held_current <= member.depth &&
      has_entry_for(member)) {
    post(member, slot);
  } else {
    release(slot);
  }
  refill(member);
}

// Returns false if the pool has run out.
bool Refiller::fill(Member& member) {
  while (takes_receives(member) && !entries_.empty()) {
    Slot* slot = nullptr;
    if (lender_.is_active()) [[unlikely]] {
      if (lender_.is_lendable(entries_.front()) && lender_.may_lend_to(member)) {
        slot = lender_.lend(member);
      }
      if (slot == nullptr && lender_.bars_staging(member)) break;
    }
    if (slot == nullptr) {
      if (!is_below_depth(member) || !has_entry_for(member)) break;
      slot = member.pool->acquire(member.requires_buffer());
      if (slot == nullptr) return false;
    }
    count_in(member, *slot);
    member.held_bytes += slot->size();
    member.update_order();
    if (!post(member, *slot)) break;
  }
  return true;
}

void Refiller::refill(Member& member) {
  const bool supplied = fill(member);
  if (supplied) {
    List<Member, AwaitsBuffers>::remove(member);
  } else {
    members_.awaits_buffers.push_back(member);
  }
  if (takes_receives(member) && (lender_.is_active() || (supplied && is_below_depth(member)))) {
    members_.mark_for_refill(member);
  } else {
    List<Member, NeedsRefill>::remove(member);
  }
  member.update_claim();
  member.fast_path_above = fast_path_above(member);
}

uint32_t Refiller::fast_path_above(const Member& member) const {
  const bool steady = member.posted == member.held && member.held == member.held_current &&
                      member.held <= member.depth && member.stale.empty();
  if (!steady || !fast_path_allowed_ || !takes_receives(member) || lender_.is_active() ||
      member.type == IBV_QPT_UD || member.may_deepen) {
    return Member::kNoFastPath;
  }
  return std::max(entries_.limit(), members_.count() == 1 ? member.posted : 1);
}

void Refiller::refill_needy() {
  if (entries_.empty()) return;
  members_.needs_refill.for_each([this](Member& member) { refill(member); });
}

void Refiller::refill_awaiting() {
  members_.awaits_buffers.for_each([this](Member& member) { refill(member); });
}

void Refiller::mark_stale(Member& member) {
  lender_.take_all_back(member);
  member.slots.for_each([&](Slot& slot) {
    if (List<Slot, Waiting>::holds(slot)) {
      release(slot);
      return;
    }
    count_out(member, slot);
    slot.stale = true;
    List<Slot, Held>::remove(slot);
    member.stale.push_back(slot);
  });
  member.posted = 0;
  member.update_order();
  refill(member);
}

void Refiller::adopt(Slot& slot) {
  slot.stale = false;
  List<Slot, Held>::remove(slot);
  count_in(*slot.member, slot);
  slot.member->update_order();
}

void Refiller::release_stale(Member& member) {
  while (!member.stale.empty()) release(member.stale.front());
  member.update_claim();
}

void Refiller::forbid_fast_path() {
  if (std::exchange(fast_path_allowed_, false)) members_.close_fast_paths();
}

}  // namespace verbshim
