#include "emul/progress/completion_queue.h"

#include "emul/progress/engine.h"

namespace verbshim {

CompletionQueue::CompletionQueue(DeviceContext& ctx, ibv_cq* cq, ibv_cq& visible)
    : vendor_poll_(ctx.device.ops.poll_cq),
      cq_(cq),
      ctx_(ctx),
      visible_(visible),
      notifier_(ctx, cq),
      ring_(cq->cqe + 1) {
  // The program may have armed the CQ already, and notifying an unarmed one is harmless.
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
  on ? state_.fetch_or(flag) : state_.fetch_and(~flag);
}

template <typename Visit>
void CompletionQueue::for_each_engine(Visit visit) {
  for (const Source* source = &sources_; source != nullptr; source = source->next) {
    PollContext* polling = source->polling;
    if (polling == nullptr) continue;
    const Guard guard(polling->lock);
    if (polling->engine != nullptr) visit(*polling);
  }
}

void CompletionQueue::attach(PollContext& polling) {
  const Guard guard(lock_);
  Source* vacant = nullptr;
  Source* last = nullptr;
  for (Source* source = &sources_; source != nullptr; source = source->next) {
    if (source->polling == &polling) {
      ++source->users;
      return;
    }
    if (source->polling == nullptr && vacant == nullptr) vacant = source;
    last = source;
  }
  if (vacant == nullptr) last->next = vacant = new Source;
  vacant->users = 1;
  vacant->polling = &polling;
  choose_engine();
}

void CompletionQueue::detach(PollContext& polling) {
  const Guard guard(lock_);
  for (Source* source = &sources_; source != nullptr; source = source->next) {
    if (source->polling == &polling && --source->users == 0) source->polling = nullptr;
  }
  choose_engine();
}

void CompletionQueue::choose_engine() {
  uintptr_t only = kNotOneEngine;
  engine_count_ = 0;
  for (const Source* source = &sources_; source != nullptr; source = source->next) {
    if (source->polling == nullptr) continue;
    only =
        ++engine_count_ == 1 ? reinterpret_cast<uintptr_t>(source->polling.load()) : kNotOneEngine;
  }
  uintptr_t state = state_.load();
  while (!state_.compare_exchange_weak(state, (state & kFlags & ~kNotOneEngine) | only)) {
  }
}

bool CompletionQueue::in_use() {
  const Guard guard(lock_);
  return engine_count_ != 0;
}

int CompletionQueue::finish_poll(PollContext& polling, int work, int count, ibv_wc* wc) {
  return finish_poll_with(polling, count, wc, [&](PollOutput& output) {
    polling.engine->process(work - polling.deferred, output);
  });
}

[[gnu::noinline]] int CompletionQueue::after_vendor(int found, int count, ibv_wc* wc) try {
  if (found < 0) return found;
  const int kept = filter(found, wc);
  if (kept == count) {
    set(kOurTurn, true);
    return kept;
  }
  // The notifier's completion took an entry that one behind it could have had.
  if (found == count) return kept + std::max(0, poll_generally(count - kept, wc + kept));
  return kept + poll_emulated(count - kept, wc + kept);
} catch (const std::exception& error) {
  return -errno_of(error);
}

[[gnu::noinline]] int CompletionQueue::poll_generally(int count, ibv_wc* wc) try {
  const bool our_turn = has(kOurTurn);
  int found = 0;
  if (our_turn) {
    set(kOurTurn, false);
    found = poll_emulated(count, wc);
    if (found == count) return found;
  }
  const int real = poll_vendor(count - found, wc + found);
  if (real < 0) return found != 0 ? found : real;
  found += real;
  if (found == count) {
    set(kOurTurn, true);
  } else if (!our_turn) {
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
    kept += filter(found, wc + kept);
    if (found < asked || kept == count) return kept;
  }
}

int CompletionQueue::poll_emulated(int count, ibv_wc* wc) {
  PollOutput output{.cq = this, .next = wc + take_queued(count, wc), .end = wc + count};
  if (output.next == output.end) return count;
  for_each_engine([&](PollContext& polling) {
    polling.polled = true;
    const int arrived = polling.poll(polling.first_cq, PollContext::kBatch, polling.batch.data());
    if ((arrived | polling.deferred) != 0) polling.engine->process(arrived, output);
  });
  const auto taken = static_cast<int>(output.next - wc);
  return taken + take_queued(count - taken, output.next);
}

int CompletionQueue::take_queued(int count, ibv_wc* wc) {
  if (count <= 0 || !has(kQueued)) return 0;
  // A notification uses the entry that the program has reckoned for its emulated completion, so it
  // must have left the vendor's CQ before the program can count that entry as free.
  const int real = vendor_goes_first() ? std::max(0, poll_vendor(count, wc)) : 0;
  const Guard guard(lock_);
  const int taken = take_completions(ring_, count - real, wc + real);
  if (ring_.empty()) set(kQueued, false);
  return real + taken;
}

int CompletionQueue::filter(int count, ibv_wc* wc) {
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
    for_each_engine([&wc](PollContext& polling) { polling.engine->note_failure(wc.qp_num); });
  }
  return true;
}

void CompletionQueue::push(std::span<const ibv_wc> completions, Solicited solicited) {
  const Guard guard(lock_);
  if (ring_.empty()) set(kQueued, true);
  for (const ibv_wc& wc : completions) {
    if (!ring_.full()) [[likely]] {
      ring_.push_back(wc);
    } else if (!std::exchange(overrun_, true)) {
      ctx_.events->raise(IBV_EVENT_CQ_ERR, &visible_);
    }
  }
  if (arming_ == Arming::none) return;
  if (arming_ == Arming::all || solicited == Solicited::yes ||
      completions.front().status != IBV_WC_SUCCESS) {
    notify();
  } else if (solicited == Solicited::unknown) {
    maybe_solicited_ = true;
  }
}

void CompletionQueue::notify_if_maybe_solicited() {
  if (arming() != Arming::solicited) return;
  const Guard guard(lock_);
  if (maybe_solicited_) notify();
}

int CompletionQueue::arm_vendor(bool solicited_only) {
  if (GrowableCq* parts = growable()) return parts->arm(solicited_only);
  return ctx_.device.ops.req_notify_cq(cq_, solicited_only ? 1 : 0);
}

int CompletionQueue::arm(bool solicited_only) {
  if (cq_->channel == nullptr) return arm_vendor(solicited_only);
  // What has arrived by now raises no event, as on hardware.
  for_each_engine([](PollContext& polling) { polling.engine->catch_up(); });
  await_notifications();
  {
    const Guard guard(lock_);
    const int error = arm_vendor(solicited_only);
    if (error != 0 && !(notifier_.outlives_device() && errno_of(error) == EIO)) return error;
    // An arming for any completion outranks this one until an event has used it up.
    const bool spent = fired_.exchange(false, std::memory_order_relaxed) || arming_assumed_;
    arming_ =
        !solicited_only || (arming_ == Arming::all && !spent) ? Arming::all : Arming::solicited;
    maybe_solicited_ = maybe_solicited_ && !spent;
    arming_assumed_ = false;
    set(kArmed, true);
  }
  for_each_engine([&](PollContext& polling) {
    if (solicited_only && polling.engine->is_armed_too_widely()) {
      const Unlocked unlocked(polling.lock);
      ControlSection section(polling);
      if (polling.engine != nullptr) polling.engine->narrow_arming(section);
    }
    if (polling.engine != nullptr) polling.engine->expect_sleep(*this);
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
  maybe_solicited_ = false;
  notified_late_ = fired_.load(std::memory_order_relaxed);
  set(kArmed, false);
}

void CompletionQueue::resize(int entries) {
  const Guard guard(lock_);
  if (entries < 0 || static_cast<size_t>(entries) < ring_.size()) fail(EINVAL);
  if (GrowableCq* parts = growable()) {
    parts->resize(entries, ring_.size());
  } else {
    check(ctx_.device.ops.resize_cq(cq_, entries));
    visible_.cqe = cq_->cqe;
  }
  ring_.set_capacity(std::max<size_t>(ring_.size(), visible_.cqe + 1));
}

GrowableCq& CompletionQueue::make_growable(int vector) {
  if (growable_owner_) return *growable_owner_;
  auto parts = std::make_unique<GrowableCq>(ctx_, cq_, visible_, vector);
  ibv_cq* notified = cq_->channel != nullptr ? parts->claim(CqNotifier::kMaxLateEntries) : nullptr;
  growable_owner_ = std::move(parts);
  growable_.store(growable_owner_.get(), std::memory_order_release);
  set(kGrowable, true);
  // From now on the first CQ's queue pairs may use all of it.
  if (notified != nullptr) notifier_.move_to(notified);
  return *growable_owner_;
}

}  // namespace verbshim
