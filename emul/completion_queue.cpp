#include "emul/completion_queue.h"

#include <algorithm>

#include "emul/engine.h"

namespace verbshim {

CompletionQueue::CompletionQueue(Host& host, ibv_cq* cq, ibv_cq& shown)
    : vendor_poll_(host.device.ops.poll_cq),
      cq_(cq),
      host_(host),
      shown_(shown),
      notifier_(host, cq),
      ring_(cq->cqe + 1) {
  // The program may have armed the CQ before the plugin looked. Notifying an unarmed one is
  // harmless.
  if (cq->channel != nullptr) {
    arming_ = Arming::all;
    arming_assumed_ = true;
    set(kArmed, true);
  }
}

CompletionQueue::~CompletionQueue() {
  for (Source* source = sources_.next; source != nullptr;) {
    delete std::exchange(source, source->next.load());
  }
}

void CompletionQueue::set(Flag flag, bool on) {
  if (on) {
    state_.fetch_or(flag);
  } else {
    state_.fetch_and(~flag);
  }
}

template <typename Visit>
void CompletionQueue::for_each_engine(Visit visit) {
  for (const Source* source = &sources_; source != nullptr; source = source->next) {
    Gate* gate = source->gate;
    if (gate == nullptr) continue;
    const Guard guard(gate->lock);
    if (gate->engine != nullptr) visit(*gate);
  }
}

void CompletionQueue::attach(Gate& gate) {
  const Guard guard(lock_);
  Source* place = nullptr;
  Source* last = nullptr;
  for (Source* source = &sources_; source != nullptr; source = source->next) {
    if (source->gate == &gate) {
      ++source->users;
      return;
    }
    if (source->gate == nullptr && place == nullptr) place = source;
    last = source;
  }
  if (place == nullptr) last->next = place = new Source;
  place->users = 1;
  place->gate = &gate;
  choose_gate();
}

void CompletionQueue::detach(Gate& gate) {
  const Guard guard(lock_);
  for (Source* source = &sources_; source != nullptr; source = source->next) {
    if (source->gate == &gate && --source->users == 0) source->gate = nullptr;
  }
  choose_gate();
}

void CompletionQueue::choose_gate() {
  uintptr_t only = kNotOneGate;
  int gates = 0;
  for (const Source* source = &sources_; source != nullptr; source = source->next) {
    if (source->gate == nullptr) continue;
    only = ++gates == 1 ? reinterpret_cast<uintptr_t>(source->gate.load()) : kNotOneGate;
  }
  uintptr_t state = state_.load();
  while (!state_.compare_exchange_weak(state, (state & kFlags & ~kNotOneGate) | only)) {
  }
}

bool CompletionQueue::in_use() {
  const Guard guard(lock_);
  for (const Source* source = &sources_; source != nullptr; source = source->next) {
    if (source->gate != nullptr) return true;
  }
  return false;
}

int CompletionQueue::harvest_from(Gate& gate, int work, int count, ibv_wc* wc) {
  return harvest_with(gate, count, wc,
                      [&](Harvest& harvest) { gate.engine->absorb(work - gate.chores, harvest); });
}

[[gnu::noinline]] int CompletionQueue::after_vendor(int found, int count, ibv_wc* wc) try {
  if (found < 0) return found;
  const int kept = sift(found, wc);
  if (kept == count) {
    set(kOwed, true);
    return kept;
  }
  // The notifier's completion took a place that one behind it could have had.
  if (found == count) return kept + std::max(0, poll_generally(count - kept, wc + kept));
  return kept + poll_emulated(count - kept, wc + kept);
} catch (const std::exception& error) {
  return -errno_of(error);
}

[[gnu::noinline]] int CompletionQueue::poll_generally(int count, ibv_wc* wc) try {
  const bool owed = has(kOwed);
  int found = 0;
  if (owed) {
    set(kOwed, false);
    found = poll_emulated(count, wc);
    if (found == count) return found;
  }
  const int real = poll_vendor(count - found, wc + found);
  if (real < 0) return found != 0 ? found : real;
  found += real;
  if (found == count) {
    set(kOwed, true);
  } else if (!owed) {
    found += poll_emulated(count - found, wc + found);
  }
  return found;
} catch (const std::exception& error) {
  return -errno_of(error);
}

int CompletionQueue::poll_vendor(int count, ibv_wc* wc) {
  GrowableCq* const parts = growable();
  int kept = 0;
  for (;;) {
    const int asked = count - kept;
    const int found =
        parts != nullptr ? parts->poll(asked, wc + kept) : vendor_poll_(cq_, asked, wc + kept);
    if (found <= 0) return kept != 0 ? kept : found;
    kept += sift(found, wc + kept);
    if (found < asked || kept == count) return kept;
  }
}

int CompletionQueue::poll_emulated(int count, ibv_wc* wc) {
  Harvest harvest{.cq = this, .next = wc + take_queued(count, wc), .end = wc + count};
  if (harvest.next == harvest.end) return count;
  for_each_engine([&](Gate& gate) {
    gate.polled = true;
    const int arrived = gate.poll(gate.lane, Gate::kBatch, gate.batch.data());
    if ((arrived | gate.chores) != 0) gate.engine->absorb(arrived, harvest);
  });
  const auto taken = static_cast<int>(harvest.next - wc);
  return taken + take_queued(count - taken, harvest.next);
}

int CompletionQueue::take_queued(int count, ibv_wc* wc) {
  if (count <= 0 || !has(kQueued)) return 0;
  // A notification uses the entry that the program has reckoned for its emulated completion, so it
  // must have left the vendor's CQ before the program can count that entry as free.
  const int real = vendor_goes_first() ? std::max(0, poll_vendor(count, wc)) : 0;
  const Guard guard(lock_);
  const int taken = ring_.take(count - real, wc + real);
  if (ring_.empty()) set(kQueued, false);
  return real + taken;
}

int CompletionQueue::sift(int count, ibv_wc* wc) {
  int kept = 0;
  for (int i = 0; i < count; ++i) {
    const bool ordinary = wc[i].status == IBV_WC_SUCCESS && wc[i].wr_id != notifier_.wr_id();
    if (!ordinary && !inspect(wc[i])) continue;
    if (kept != i) wc[kept] = wc[i];
    ++kept;
  }
  return kept;
}

bool CompletionQueue::inspect(const ibv_wc& wc) {
  if (wc.wr_id == notifier_.wr_id() && notifier_.note_polled()) return false;
  if (wc.status != IBV_WC_SUCCESS) {
    for_each_engine([&wc](Gate& gate) { gate.engine->note_failure(wc.qp_num); });
  }
  return true;
}

void CompletionQueue::push(std::span<const ibv_wc> completions, Solicited solicited) {
  const Guard guard(lock_);
  if (ring_.empty()) set(kQueued, true);
  for (const ibv_wc& wc : completions) {
    if (!ring_.full()) [[likely]] {
      ring_.push(wc);
    } else if (!std::exchange(overrun_, true)) {
      host_.events->raise(IBV_EVENT_CQ_ERR, &shown_);
    }
  }
  if (arming_ == Arming::none) return;
  if (arming_ == Arming::all || solicited == Solicited::yes ||
      completions.front().status != IBV_WC_SUCCESS) {
    notify();
  } else if (solicited == Solicited::unknown) {
    unsure_ = true;
  }
}

Arming CompletionQueue::arming() const { return arming_.load(std::memory_order_relaxed); }

void CompletionQueue::announce_unsure() {
  if (arming() != Arming::solicited) return;
  const Guard guard(lock_);
  if (unsure_) notify();
}

int CompletionQueue::arm_vendor(bool solicited_only) {
  if (GrowableCq* parts = growable()) return parts->arm(solicited_only);
  return host_.device.ops.req_notify_cq(cq_, solicited_only ? 1 : 0);
}

int CompletionQueue::arm(bool solicited_only) {
  if (cq_->channel == nullptr) return arm_vendor(solicited_only);
  // What has arrived by now raises no event, as on hardware.
  for_each_engine([](Gate& gate) { gate.engine->catch_up(); });
  await_notifications();
  {
    const Guard guard(lock_);
    if (const int error = arm_vendor(solicited_only)) return error;
    // An arming for any completion outranks this one until an event has used it up.
    const bool spent = fired_.exchange(false, std::memory_order_relaxed) || arming_assumed_;
    arming_ =
        !solicited_only || (arming_ == Arming::all && !spent) ? Arming::all : Arming::solicited;
    unsure_ = unsure_ && !spent;
    arming_assumed_ = false;
    set(kArmed, true);
  }
  for_each_engine([&](Gate& gate) {
    if (solicited_only && gate.engine->is_armed_too_widely()) {
      const Unlocked unlocked(gate.lock);
      ControlSection section(gate);
      if (gate.engine != nullptr) gate.engine->narrow_lanes(section);
    }
    if (gate.engine != nullptr) gate.engine->expect_sleep(*this);
  });
  return 0;
}

// A notification that is still on its way must not fire a new arming. If an event came since it was
// sent, that event was its own.
void CompletionQueue::await_notifications() {
  {
    const Guard guard(lock_);
    if (fired_.load(std::memory_order_relaxed) && !notified_late_) return;
  }
  notifier_.cancel_or_await();
}

// The vendor's CQ decides whether an event follows, so notifying once too often does no harm.
void CompletionQueue::notify() {
  notifier_.notify(!arming_assumed_);
  arming_ = Arming::none;
  unsure_ = false;
  notified_late_ = fired_.load(std::memory_order_relaxed);
  set(kArmed, false);
}

void CompletionQueue::resize(int entries) {
  const Guard guard(lock_);
  if (entries < 0 || static_cast<size_t>(entries) < ring_.size()) fail(EINVAL);
  if (GrowableCq* parts = growable()) {
    parts->resize(entries, ring_.size());
  } else {
    check(host_.device.ops.resize_cq(cq_, entries));
    shown_.cqe = cq_->cqe;
  }
  ring_.set_capacity(shown_.cqe + 1);
}

GrowableCq& CompletionQueue::make_growable(int vector) {
  if (growable_owner_) return *growable_owner_;
  auto parts = std::make_unique<GrowableCq>(host_, cq_, shown_, vector);
  ibv_cq* notified = cq_->channel != nullptr ? parts->claim(CqNotifier::kMaxLateEntries) : nullptr;
  growable_owner_ = std::move(parts);
  growable_.store(growable_owner_.get(), std::memory_order_release);
  set(kGrowable, true);
  // From now on the first CQ's queue pairs may use all of it.
  if (notified != nullptr) notifier_.move_to(notified);
  return *growable_owner_;
}

}  // namespace verbshim
