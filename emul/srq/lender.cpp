#include "emul/srq/lender.h"

namespace verbshim {

Lender::Lender(const DeviceContext& ctx, ibv_pd* pd, RecvWqeQueue& entries,
               const MemberTable& members)
    : regions_(ctx.regions),
      entries_(entries),
      members_(members),
      pd_handle_(pd->handle),
      max_sge_(std::clamp<uint32_t>(ctx.device.limits().max_sge, 1, entries.max_sge())),
      min_length_(ctx.options.srq_lend == Emulation::always && entries.is_shared()
                      ? ctx.options.srq_lend_min
                      : UINT64_MAX) {}

void Lender::start(bool all) {
  active_ = true;
  lends_all_ = lends_all_ || all;
}

bool Lender::is_lendable(const Receive& entry) const {
  return entry.sge_count <= max_sge_ && (lends_all_ || entry.length >= min_length_);
}

bool Lender::may_lend_to(const Member& member) const {
  // A loan behind staged buffers would be overtaken by younger entries.
  if (member.proxy == nullptr || member.posted != member.loans ||
      member.posted >= member.queue_size || member.pool->pd->handle != pd_handle_) {
    return false;
  }
  const uint32_t share = entries_.outstanding() / members_.count();
  if (lends_all_) return member.loans < std::max(share, 1U);
  if (member.must_not_run_dry() && members_.count() > 1) return false;
  // Half stays behind, so that every connection can still be served.
  return member.loans < share / 2;
}

bool Lender::bars_staging(const Member& member) const {
  const Receive& oldest = entries_.front();
  if (lends_all_) {
    return member.posted != 0 || regions_.unreachable(oldest.sges(), oldest.sge_count);
  }
  return is_lendable(oldest) && member.posted != 0 && !member.must_not_run_dry();
}

Slot* Lender::lend(Member& member) noexcept try {
  if (free_.empty()) {
    auto loan = std::make_unique<Loan>();
    Slot& fresh = slots_.emplace_back();
    fresh.loan = std::move(loan);
    free_.push_back(fresh);
  }
  Slot& slot = free_.pop_front();
  entries_.lend(*slot.loan);
  slot.loan_open = true;
  slot.wr = {.wr_id = reinterpret_cast<uintptr_t>(&slot),
             .next = nullptr,
             .sg_list = slot.loan->sges.data(),
             .num_sge = static_cast<int>(slot.loan->receive.sge_count)};
  ++member.loans;
  return &slot;
} catch (const std::bad_alloc&) {
  return nullptr;
}

bool Lender::settle(Slot& slot) {
  if (!std::exchange(slot.loan_open, false)) return false;
  --slot.member->loans;
  entries_.settle();
  return true;
}

void Lender::take_back(Slot& slot) {
  if (!std::exchange(slot.loan_open, false)) return;
  --slot.member->loans;
  entries_.give_back(*slot.loan);
}

void Lender::take_all_back(Member& member) {
  // The youngest goes back first, so that the oldest ends up in front.
  List<Slot, Held> seen;
  while (member.loans != 0) {
    Slot& slot = member.slots.back();
    List<Slot, Held>::remove(slot);
    seen.push_back(slot);
    take_back(slot);
  }
  while (!seen.empty()) member.slots.push_back(seen.pop_front());
}

void Lender::release(Slot& slot) {
  List<Slot, Held>::remove(slot);
  slot.stale = false;
  free_.push_back(slot);
}

}  // namespace verbshim
