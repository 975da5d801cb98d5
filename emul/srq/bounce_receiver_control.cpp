// The life of a member, the entries that need preparation, and the background thread's share.
#include <thread>

#include "common/log.h"
#include "emul/srq/bounce_receiver.h"

namespace verbshim {
namespace {

// A poll looks at every internal CQ, so the first has room for many members while that is cheap.
constexpr uint64_t kMembersPerCq = 64;
constexpr uint64_t kMinCqEntries = 4096;
constexpr uint64_t kLargeCqEntries = 32767;
constexpr uint64_t kBudgetPerCqEntry = 1024;
constexpr uint64_t kCqGrowth = 8;

// Unreachable entries longer than this part of the budget are lent to a lone member.
constexpr uint64_t kLongEntryShare = 8;
constexpr auto kCopyTimeout = 1s;
constexpr auto kCopyPollInterval = 100us;
constexpr auto kControlLockRetry = 1ms;

}  // namespace

// Returns the index of an internal CQ that has room for this many more completions.
size_t BounceReceiver::make_room(ControlSection& section, uint32_t entries) {
  if (const size_t found = find_room(entries); found != cqs_.size()) return found;

  const auto max_cqe = static_cast<uint64_t>(ctx_.device.limits().max_cqe);
  uint64_t size = 0;
  if (!cqs_.empty()) {
    ibv_cq* last = cqs_.back().cq.get();
    const int before = last->cqe;
    const auto larger = static_cast<int>(std::min(2 * (uint64_t{entries} + before), max_cqe));
    // Soft-RoCE, whose CQs are small, loses completions that come during a resize.
    if (max_cqe > kLargeCqEntries && larger - before >= static_cast<int>(entries) &&
        section.unlocked([&] { return ctx_.device.ops.resize_cq(last, larger); }) == 0) {
      cqs_.back().room += larger - before;
      return cqs_.size() - 1;
    }
    size = kCqGrowth * before;
  } else if (entries_.is_shared()) {
    size = std::min(std::clamp(entries * kMembersPerCq, kMinCqEntries, kLargeCqEntries),
                    staging_.budget() / kBudgetPerCqEntry);
  }
  const auto total =
      static_cast<int>(std::min(std::max<uint64_t>(size, entries + kReservedCqEntries), max_cqe));
  add_internal_cq(section.unlocked([&] { return create_internal_cq(total); }),
                  total - static_cast<int>(kReservedCqEntries));
  return cqs_.size() - 1;
}

void BounceReceiver::join(Member& member, ibv_qp_init_attr_ex& attr) {
  start();
  ControlSection section(polling_);
  member.type = attr.qp_type;
  staging_.plan_queue(section, member);
  member.internal_cq = make_room(section, member.queue_size);
  if (longest_unreachable_) plan_for_unreachable(section, members_.count() + 1);
  if (members_.count() == 0) inherit_arming(section);
  staging_.join(member, attr.pd);
  cqs_[member.internal_cq].room -= static_cast<int>(member.queue_size);
  use_new_entries();

  attr.srq = nullptr;
  attr.recv_cq = cqs_[member.internal_cq].cq.get();
  attr.cap.max_recv_wr = member.queue_size;
  attr.cap.max_recv_sge =
      std::max(lender_.max_sge(), !member.lossy() && staging_.can_overflow() ? 2U : 1U);
}

void BounceReceiver::bind(Member& member, ibv_qp* qp) {
  const Guard guard(polling_.lock);
  members_.set_qp(member, qp);
}

void BounceReceiver::open(Member& member, uint32_t ceiling) {
  ControlSection section(polling_);
  if (member.state == Member::State::failed) return;
  // A RoCE queue pair that has reached INIT has an empty receive queue.
  if (!member.stale.empty() && !ctx_.device.is_iwarp()) {
    drain();
    refiller_.release_stale(member);
  }
  member.state = Member::State::receiving;
  member.ceiling = ceiling;
  staging_.start(section, member);
  request_background_work();
}

void BounceReceiver::set_rnr_behaviour(Member& member, RnrBehaviour rnr) {
  ControlSection section(polling_);
  if (std::exchange(member.rnr, rnr) == rnr) return;
  try {
    staging_.start(section, member);
  } catch (const std::exception&) {
    // The verb has succeeded, and the background thread tries again.
  }
  request_background_work();
}

Member::State BounceReceiver::pause(Member& member) {
  ControlSection section(polling_);
  drain();
  const Time deadline = Clock::now() + kCopyTimeout;
  while (copier_.is_busy() && member.held > member.posted && Clock::now() < deadline) {
    connect_copier(section);
    section.unlocked([] { std::this_thread::sleep_for(kCopyPollInterval); });
    drain();
  }
  while (member.failure) monitor_.finish_rejection(section, member);
  const Member::State state = std::exchange(member.state, Member::State::idle);
  staging_.note_state(member);
  return state;
}

void BounceReceiver::resume(Member& member, Member::State state) {
  const ControlSection section(polling_);
  member.state = state;
  staging_.note_state(member);
  request_background_work();
}

void BounceReceiver::reclaim(Member& member, bool destroyed) {
  ControlSection section(polling_);
  drain();
  while (copier_.is_busy() && copier_.copy().source->member == &member) {
    if (Slot* source = copier_.abandon(section, entries_)) refiller_.release(*source);
  }
  refiller_.mark_stale(member);
  if (destroyed) refiller_.release_stale(member);
  QpErrorMonitor::forget(member);
  if (member.rnr == RnrBehaviour::gives_up) member.rnr = RnrBehaviour::retries;
  member.was_reset = true;
  use_new_entries();
  wake_background();
}

void BounceReceiver::leave(Member& member) {
  ControlSection section(polling_);
  cqs_[member.internal_cq].room += static_cast<int>(member.queue_size);
  staging_.leave(section, member);
  use_new_entries();
}

void BounceReceiver::note_failure(uint32_t qp_num) {
  if (Member* member = members_.find(qp_num)) monitor_.suspect(*member);
}

void BounceReceiver::member_failed(Member& member) {
  if (member.depth != 0 || lender_.is_active()) {
    staging_.note_state(member);
    wake_background();
  }
  // After a rejected message the device may still be writing to the loans behind it.
  if (member.loans == 0 || (member.rejecting && member.posted != 0)) return;
  lender_.take_all_back(member);
  use_new_entries();
}

void BounceReceiver::resize(ControlSection& section, uint32_t capacity) {
  for (const Member& member : members_.all) {
    if (member.rnr != RnrBehaviour::fatal || capacity <= member.queue_size) continue;
    log(LogLevel::error,
        "%s: at full depth an SRQ cannot outgrow its queue pairs' %u entries; resize it before "
        "they are made",
        ctx_.device.name(), member.queue_size);
    fail(EINVAL);
  }
  entries_.resize(capacity);
  polling_.fast_post_sizes = 0;
  staging_.replan(section);
  request_background_work();
}

void BounceReceiver::set_limit(uint32_t limit) {
  if (limit > entries_.limit()) members_.close_fast_paths();
  entries_.set_limit(limit);
}

bool BounceReceiver::is_unreachable(const Receive& entry) const {
  return entries_.is_shared() && ctx_.regions.unreachable(entry.sges(), entry.sge_count);
}

bool BounceReceiver::is_ready_for(const Receive& entry) const {
  if (!copies_by_loopback_ && is_unreachable(entry)) {
    return longest_unreachable_ >= entry.length && staging_.covers(0);
  }
  return staging_.covers(entry.length) && entry.length < lender_.starting_length();
}

void BounceReceiver::prepare_for(ControlSection& section, const Receive& entry) {
  const bool unreachable = is_unreachable(entry);
  if (unreachable) {
    const auto before = std::exchange(longest_unreachable_,
                                      std::max(longest_unreachable_.value_or(0), entry.length));
    try {
      plan_for_unreachable(section, members_.count());
    } catch (const std::exception&) {
      longest_unreachable_ = before;
      throw;
    }
  }
  if (entry.length >= lender_.starting_length()) {
    lender_.start(false);
    staging_.replan(section);
  }
  staging_.grow_for(section, unreachable && !copies_by_loopback_ ? 0 : entry.length);
  request_background_work();
}

// Chooses how messages reach entries that the CPU cannot write, or throws EINVAL.
void BounceReceiver::plan_for_unreachable(ControlSection& section, uint32_t members) {
  const Emulation setting = ctx_.options.srq_lend;
  const uint32_t length = longest_unreachable_.value_or(0);
  if (setting == Emulation::automatic && members == 0) return;
  if (setting == Emulation::automatic && !lender_.lends_all()) {
    const bool affordable = members > 1 || length <= staging_.budget() / kLongEntryShare;
    if (copies_by_loopback_ || (affordable && copier_.connect(section, cqs_.front().cq.get()))) {
      staging_.lengthen(section, length);
      copies_by_loopback_ = true;
      return;
    }
  }
  if (setting == Emulation::off) {
    log(LogLevel::error,
        "%s: the CPU cannot write this SRQ's buffers, and srq_lend = off keeps the device from "
        "writing them; set srq_lend = auto",
        ctx_.device.name());
    fail(EINVAL);
  }
  if (setting == Emulation::automatic && members > 1) {
    log(LogLevel::error,
        "%s: the CPU cannot write this SRQ's buffers, so they must be lent to its queue pairs, "
        "where an idle one can keep them from the others; set srq_lend = always to allow that",
        ctx_.device.name());
    fail(EINVAL);
  }
  if (lender_.lends_all()) return;
  lender_.start(true);
  staging_.replan(section);
}

void BounceReceiver::connect_copier(ControlSection& section) {
  if (!copier_.awaits_connection()) return;
  copier_.connect(section, cqs_.front().cq.get());
  use_new_entries();
}

Time BounceReceiver::background_due() const {
  return copier_.awaits_connection() ? Time() : std::min(monitor_.due(), staging_.due());
}

Time BounceReceiver::housekeep(Time now) {
  {
    const Guard guard(polling_.lock);
    background_requested_ = false;
    staging_.planner().sample_dryness(polling_.batch[0].qp_num);
    if (const Time due = background_due(); due > now) return due;
  }
  // Other engines share this thread, and the holder may be pinning for a long time.
  if (!polling_.control.try_lock()) return now + kControlLockRetry;
  ControlSection section(polling_, std::adopt_lock);
  if (monitor_.due() <= now) monitor_.check(section, now);
  connect_copier(section);
  if (staging_.due() <= now) staging_.work(section, now);
  return background_due();
}

Owned<ibv_qp> BounceReceiver::spend_arming(ibv_cq* internal) try {
  return flush_a_receive(ctx_.device, pd_, internal, reinterpret_cast<uintptr_t>(&own_slot_));
} catch (const std::exception& error) {
  log(LogLevel::info, "%s: the next completion event may be unsolicited: %s", ctx_.device.name(),
      error.what());
  return {};
}

}  // namespace verbshim
