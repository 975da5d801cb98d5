#include "emul/progress/engine.h"

#include <poll.h>

namespace verbshim {
namespace {

// While the program polls, the thread only wakes on a timer, to see whether it still does.
constexpr auto kFirstTick = 1ms;
constexpr auto kMaxTick = 8ms;
// Internal CQs that are armed for solicited messages must still be emptied of the others.
constexpr auto kMaxSolicitedOnlyTick = 128ms;
constexpr auto kMaxSkip = 64ms;
constexpr int kGraceTicks = 3;
constexpr auto kMaxEventWait = 200ms;

}  // namespace

Engine::Engine(DeviceContext& ctx)
    : ctx_(ctx),
      polling_(ctx.poll_contexts.take()),
      counters_(acquire_counters(ctx.device.name())),
      tick_(kFirstTick) {}

Engine::~Engine() {
  stop();
  release_counters(counters_);
  polling_.taken = false;
}

void Engine::stop() {
  if (std::exchange(stopped_, true)) return;
  if (own_channel_) reactor_->unwatch(own_channel_->get()->fd);
  if (reactor_ != nullptr) reactor_->remove(*this);
  const ControlSection section(polling_);
  for (const InternalCq& internal : cqs_) internal.channel->remove(internal.cq.get());
  // A standby closes before this engine's own device does.
  std::erase_if(cqs_, [this](const InternalCq& internal) { return internal.channel != channel_; });
  polling_.engine = nullptr;
  polling_.poll = PollContext::poll_nothing;
  polling_.first_cq = nullptr;
  polling_.deferred = 0;
  polling_.close_fast_paths();
}

void Engine::start() {
  const Guard guard(starting_);
  if (channel_ != nullptr) return;
  if (reactor_ == nullptr) {
    Reactor& reactor = Reactor::instance();
    reactor.add(*this);
    const Guard engine_guard(polling_.lock);
    reactor_ = &reactor;
  }
  if (hosts_channel_ == nullptr) {
    reactor_->watch(*this, own_channel_.emplace(ctx_.device, *reactor_).get()->fd);
  }
  const Guard engine_guard(polling_.lock);
  channel_ = own_channel_ ? &*own_channel_ : hosts_channel_;
  polling_.engine = this;
}

Owned<ibv_cq> Engine::create_internal_cq(int entries, const EventChannel* standby) const {
  const EventChannel& channel = standby != nullptr ? *standby : *channel_;
  return channel.device.create_cq(entries, channel.get());
}

void Engine::add_internal_cq(Owned<ibv_cq> cq, int entries, EventChannel* standby) {
  EventChannel& channel = standby != nullptr ? *standby : *channel_;
  cqs_.reserve(cqs_.size() + 1);
  channel.add(cq.get(), *this);
  cqs_.push_back({.cq = std::move(cq),
                  .channel = &channel,
                  .poll = standby != nullptr ? standby->device.ops.poll_cq : poll_cq_,
                  .room = entries,
                  .capacity = entries});
  polling_.first_cq = cqs_.front().cq.get();
  polling_.poll = poll_cq_;
  review_internal_cqs();
  wake_background();
}

void Engine::review_internal_cqs() {
  const bool has_more = std::any_of(cqs_.begin() + 1, cqs_.end(), [this](const InternalCq& each) {
    return each.channel == channel_ || each.room != each.capacity;
  });
  polling_.deferred &= ~PollContext::kMoreCqs;
  if (has_more) polling_.deferred |= PollContext::kMoreCqs;
}

size_t Engine::find_room(uint32_t entries, const EventChannel* standby) const {
  const auto has_room = [&](const InternalCq& cq) {
    return cq.channel == (standby != nullptr ? standby : channel_) &&
           cq.room >= static_cast<int>(entries);
  };
  return std::ranges::find_if(cqs_, has_room) - cqs_.begin();
}

void Engine::attach(CompletionQueue& cq, bool fills) {
  if (!fills) return cq.attach(polling_);
  cq.notifier().acquire();
  try {
    add_filled(cq);
  } catch (const std::exception&) {
    cq.notifier().release();
    throw;
  }
}

void Engine::add_filled(CompletionQueue& cq) {
  const bool now = !dormant_;
  if (now) cq.attach(polling_);
  const Guard guard(polling_.lock);
  auto found = std::ranges::find(filled_, &cq, &Filled::cq);
  if (found == filled_.end()) found = filled_.insert(found, {.cq = &cq, .users = 0, .deferred = 0});
  ++found->users;
  if (!now) ++found->deferred;
  if (!dormant_) attach_deferred();
  if (reactor_ != nullptr && cq.arming() != Arming::none) wake_background();
}

void Engine::attach_deferred() {
  dormant_ = false;
  for (Filled& filled : filled_) {
    for (; filled.deferred != 0; --filled.deferred) filled.cq->attach(polling_);
  }
}

void Engine::detach(CompletionQueue& cq, bool fills) {
  if (fills) {
    cq.notifier().release();
    const Guard guard(polling_.lock);
    const auto found = std::ranges::find(filled_, &cq, &Filled::cq);
    const bool deferred = found->deferred != 0;
    if (deferred) --found->deferred;
    if (--found->users == 0) filled_.erase(found);
    if (deferred) return;
  }
  cq.detach(polling_);
}

void Engine::progress() {
  VERBSHIM_ASSERT(polling_.lock.is_held());
  PollOutput none;
  process(polling_.poll(polling_.first_cq, PollContext::kBatch, polling_.batch.data()), none);
}

void Engine::drain() {
  draining_ = true;
  const ScopeExit done([this] { draining_ = false; });
  progress();
}

Arming Engine::wanted() const {
  Arming widest = Arming::none;
  for (const Filled& filled : filled_) widest = std::max(widest, filled.cq->arming());
  return widest;
}

// Returns whether an internal CQ fired.
bool Engine::take_events() {
  if (channel_ == nullptr) return false;
  channel_->read(*this);
  bool fired = false;
  for (InternalCq& internal : cqs_) {
    if (internal.channel != channel_) internal.channel->read(*this);
    if (!internal.channel->has_fired(internal.cq.get())) continue;
    internal.armed = Arming::none;
    fired = true;
  }
  return fired;
}

void Engine::notify_if_maybe_solicited() {
  for (const Filled& filled : filled_) filled.cq->notify_if_maybe_solicited();
}

bool Engine::is_armed_too_widely() const {
  return solicited_is_hidden() && wanted() == Arming::solicited &&
         std::ranges::any_of(
             cqs_, [](const InternalCq& internal) { return internal.armed == Arming::all; });
}

// An internal CQ cannot go from any completion back to solicited ones until it has fired.
void Engine::narrow_arming(ControlSection& section) {
  if (!is_armed_too_widely()) return;
  serves_solicited_ = true;
  for (const InternalCq& internal : cqs_) {
    if (internal.armed != Arming::all) continue;
    Owned<ibv_qp> flushed = section.unlocked([&] { return spend_arming(internal.cq.get()); });
    const Time deadline = Clock::now() + kMaxEventWait;
    // The background thread may read the event first, so each wait is short.
    while (flushed && internal.armed == Arming::all && is_armed_too_widely() &&
           Clock::now() < deadline) {
      pollfd readable{.fd = channel_->get()->fd, .events = POLLIN, .revents = 0};
      section.unlocked([&] { poll(&readable, 1, 1); });
      take_events();
    }
    section.unlocked([&] { flushed.reset(); });
  }
}

// Returns whether any new completion will wake the thread.
bool Engine::arm_internal_cqs() {
  if (solicited_is_hidden() && wanted() == Arming::solicited) serves_solicited_ = true;
  const Arming arming =
      serves_solicited_ && wanted() != Arming::all ? Arming::solicited : Arming::all;
  bool armed_for_all = true;
  for (InternalCq& internal : cqs_) {
    const auto arm = internal.channel->device.ops.req_notify_cq;
    if (internal.armed < arming &&
        arm(internal.cq.get(), arming == Arming::solicited ? 1 : 0) == 0) {
      internal.armed = arming;
    }
    armed_for_all = armed_for_all && internal.armed == Arming::all;
  }
  return armed_for_all;
}

void Engine::inherit_arming(ControlSection& section) {
  if (wanted() != Arming::solicited) return;
  narrow_arming(section);
  if (!arm_internal_cqs()) wake_background();
}

void Engine::catch_up() {
  const NoCancel no_cancel;
  const bool fired = serves_solicited_ && take_events();
  progress();
  if (!fired) return;
  notify_if_maybe_solicited();
  wake_background();
}

void Engine::expect_sleep(const CompletionQueue& cq) {
  if (std::ranges::none_of(filled_, [&](const Filled& filled) { return filled.cq == &cq; })) return;
  const NoCancel no_cancel;
  const bool was_unarmed = std::ranges::any_of(
      cqs_, [](const InternalCq& internal) { return internal.armed == Arming::none; });
  if (!arm_internal_cqs()) wake_background();
  progress();
  // What came while an internal CQ was not armed may have been solicited.
  if (was_unarmed) notify_if_maybe_solicited();
}

Time Engine::on_wake(Time now) {
  skip_until_ = {};
  const Clock::duration tick = take_over();
  const Time next_work = housekeep(now);
  // The wait for the lock may have been long, and the program needs a whole tick to poll in.
  const Time end = Clock::now();
  if (tick == kMaxTick) skip_until_ = std::min(next_work, end + kMaxSkip);
  const Time next_tick = tick == Clock::duration::max() ? kNever : end + tick;
  return std::min(next_tick, next_work);
}

// On a busy CPU a tick takes work from the program, and then makes it wait for the lock.
Time Engine::on_timeout(Time now) {
  if (now < skip_until_) {
    const std::unique_lock guard(polling_.lock, std::try_to_lock);
    const uint64_t before = served_at_last_tick_;
    if (guard) {
      received_at_last_tick_ = counters_.messages_received.own();
      served_at_last_tick_ = self_served_->own();
    }
    if (!guard || served_at_last_tick_ != before) return std::min(now + kMaxTick, skip_until_);
  }
  return on_wake(now);
}

// Returns the time until the next tick.
Clock::duration Engine::take_over() {
  std::unique_lock guard(polling_.lock, std::try_to_lock);
  if (!guard) {
    guard.lock();
    // A program that is busy posting is about to poll, and events would only get in its way.
    if (counters_.messages_sent.own() != sent_at_last_tick_) polling_.polled = true;
  }
  sent_at_last_tick_ = counters_.messages_sent.own();
  const uint64_t received_before = counters_.messages_received.get();
  const bool fired = take_events();
  progress();

  served_at_last_tick_ = self_served_->own();
  const uint64_t received = counters_.messages_received.get();
  if (std::exchange(received_at_last_tick_, received) != received_before) grace_ = kGraceTicks;
  // A program that lately took messages itself is only busy. Any other waits for this thread, since
  // it polls after a message has come and never as it comes.
  const bool is_busy = received != received_before && grace_ != 0;
  const bool relied_on = received != received_before && grace_ == 0;
  if (grace_ != 0) --grace_;
  if ((std::exchange(polling_.polled, false) || is_busy) && wanted() == Arming::none) {
    tick_ = relied_on ? kFirstTick : std::min<Clock::duration>(2 * tick_, kMaxTick);
    return tick_;
  }
  if (fired) notify_if_maybe_solicited();
  // The program has stopped asking for solicited events, and an idle process must cost nothing.
  if (tick_ == kMaxSolicitedOnlyTick && wanted() == Arming::none) serves_solicited_ = false;
  const bool armed_for_all = arm_internal_cqs();
  progress();
  if (fired) notify_if_maybe_solicited();
  if (armed_for_all || counters_.messages_received.get() != received_before) {
    tick_ = kFirstTick;
  } else {
    tick_ = std::min<Clock::duration>(2 * tick_, kMaxSolicitedOnlyTick);
  }
  return armed_for_all ? Clock::duration::max() : tick_;
}

}  // namespace verbshim
