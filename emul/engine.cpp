#include "emul/engine.h"

#include <poll.h>

#include <algorithm>

namespace verbshim {
namespace {

using namespace std::chrono_literals;

// While the program polls, the thread only looks in, ever less often, to see whether it still does.
constexpr auto kFirstTick = 1ms;
constexpr auto kLongestTick = 8ms;
// Lanes that wait for solicited messages say nothing of the others, which must land all the same.
constexpr auto kLongestDeafTick = 128ms;
constexpr auto kLongestSkip = 64ms;
constexpr int kGraceLooks = 3;
constexpr auto kLongestEventWait = 200ms;

}  // namespace

Engine::Engine(Host& host)
    : host_(host),
      gate_(host.gates.take()),
      counters_(host.counters.acquire(host.device.name())),
      tick_(kFirstTick) {}

Engine::~Engine() {
  stop();
  host_.counters.release(counters_);
  gate_.taken = false;
}

void Engine::stop() {
  if (std::exchange(stopped_, true)) return;
  if (channel_) reactor_->unwatch(channel_->fd);
  if (reactor_ != nullptr) reactor_->remove(*this);
  const ControlSection section(gate_);
  gate_.engine = nullptr;
  gate_.poll = Gate::poll_nothing;
  gate_.lane = nullptr;
  gate_.chores = 0;
  gate_.close_short_cuts();
}

void Engine::start() {
  const Guard guard(starting_);
  if (channel_) return;
  Owned<ibv_comp_channel> channel = host_.device.create_channel();
  if (reactor_ == nullptr) {
    Reactor& reactor = Reactor::instance();
    reactor.add(*this);
    const Guard engine_guard(gate_.lock);
    reactor_ = &reactor;
  }
  reactor_->watch(*this, channel->fd);
  const Guard engine_guard(gate_.lock);
  channel_ = std::move(channel);
  gate_.engine = this;
}

Owned<ibv_cq> Engine::create_lane(int entries) const {
  return host_.device.create_cq(entries, channel_.get());
}

void Engine::add_lane(Owned<ibv_cq> cq, int entries) {
  lanes_.push_back({.cq = std::move(cq), .room = entries});
  gate_.lane = lanes_.front().cq.get();
  gate_.poll = poll_lane_;
  wake_background();
}

void Engine::attach(CompletionQueue& cq, bool fills) {
  if (!fills) return cq.attach(gate_);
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
  if (now) cq.attach(gate_);
  const Guard guard(gate_.lock);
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
    for (; filled.deferred != 0; --filled.deferred) filled.cq->attach(gate_);
  }
}

void Engine::detach(CompletionQueue& cq, bool fills) {
  if (fills) {
    cq.notifier().release();
    const Guard guard(gate_.lock);
    const auto found = std::ranges::find(filled_, &cq, &Filled::cq);
    const bool deferred = found->deferred != 0;
    if (deferred) --found->deferred;
    if (--found->users == 0) filled_.erase(found);
    if (deferred) return;
  }
  cq.detach(gate_);
}

void Engine::progress() {
  Harvest nobody;
  absorb(gate_.poll(gate_.lane, Gate::kBatch, gate_.batch.data()), nobody);
}

Arming Engine::wanted() const {
  Arming widest = Arming::none;
  for (const Filled& filled : filled_) widest = std::max(widest, filled.cq->arming());
  return widest;
}

// Returns whether a lane fired.
bool Engine::take_events() {
  bool fired = false;
  ibv_cq* cq = nullptr;
  void* context = nullptr;
  while (channel_ && ibv_get_cq_event(channel_.get(), &cq, &context) == 0) {
    ibv_ack_cq_events(cq, 1);
    for (Lane& lane : lanes_) {
      if (lane.cq.get() == cq) lane.armed = Arming::none;
    }
    fired = true;
  }
  return fired;
}

void Engine::announce_unsure() {
  for (const Filled& filled : filled_) filled.cq->announce_unsure();
}

bool Engine::is_armed_too_widely() const {
  return solicited_is_hidden() && wanted() == Arming::solicited &&
         std::ranges::any_of(lanes_, [](const Lane& lane) { return lane.armed == Arming::all; });
}

// A lane cannot go from any completion back to solicited ones until it has fired.
void Engine::narrow_lanes(ControlSection& section) {
  if (!is_armed_too_widely()) return;
  serves_solicited_ = true;
  for (const Lane& lane : lanes_) {
    if (lane.armed != Arming::all) continue;
    Owned<ibv_qp> flushed = section.unlocked([&] { return spend_arming(lane.cq.get()); });
    const Time deadline = Clock::now() + kLongestEventWait;
    // The background thread may read the event first, so each wait is short.
    while (flushed && lane.armed == Arming::all && is_armed_too_widely() &&
           Clock::now() < deadline) {
      pollfd readable{.fd = channel_->fd, .events = POLLIN, .revents = 0};
      section.unlocked([&] { poll(&readable, 1, 1); });
      take_events();
    }
    section.unlocked([&] { flushed.reset(); });
  }
}

// Returns whether any new completion will wake the thread.
bool Engine::arm_lanes() {
  if (solicited_is_hidden() && wanted() == Arming::solicited) serves_solicited_ = true;
  const Arming arming =
      serves_solicited_ && wanted() != Arming::all ? Arming::solicited : Arming::all;
  bool hears_all = true;
  for (Lane& lane : lanes_) {
    if (lane.armed < arming &&
        host_.device.ops.req_notify_cq(lane.cq.get(), arming == Arming::solicited ? 1 : 0) == 0) {
      lane.armed = arming;
    }
    hears_all = hears_all && lane.armed == Arming::all;
  }
  return hears_all;
}

void Engine::inherit_arming(ControlSection& section) {
  if (wanted() != Arming::solicited) return;
  narrow_lanes(section);
  if (!arm_lanes()) wake_background();
}

void Engine::catch_up() {
  const NoCancel no_cancel;
  const bool fired = serves_solicited_ && take_events();
  progress();
  if (!fired) return;
  announce_unsure();
  wake_background();
}

void Engine::expect_sleep(const CompletionQueue& cq) {
  if (std::ranges::none_of(filled_, [&](const Filled& filled) { return filled.cq == &cq; })) return;
  const NoCancel no_cancel;
  const bool unsure =
      std::ranges::any_of(lanes_, [](const Lane& lane) { return lane.armed == Arming::none; });
  if (!arm_lanes()) wake_background();
  progress();
  // What came while a lane was not armed may have been solicited.
  if (unsure) announce_unsure();
}

Time Engine::on_wake(Time now) {
  skip_until_ = {};
  const Time next_look = take_over(now);
  const Time next_work = housekeep_unlocked(now);
  if (may_skip_looks_ && next_look == now + kLongestTick) {
    skip_until_ = std::min(next_work, now + kLongestSkip);
  }
  return std::min(next_look, next_work);
}

// On a busy CPU a look takes work from the program, and then makes it wait for the lock.
Time Engine::on_timeout(Time now) {
  if (now < skip_until_) {
    const std::unique_lock guard(gate_.lock, std::try_to_lock);
    const uint64_t before = received_at_last_look_;
    if (guard) received_at_last_look_ = counters_.messages_received.own();
    if (!guard || received_at_last_look_ != before)
      return std::min(now + kLongestTick, skip_until_);
  }
  return on_wake(now);
}

Time Engine::take_over(Time now) {
  const Guard guard(gate_.lock);
  const uint64_t received_before = counters_.messages_received.get();
  const bool fired = take_events();
  progress();
  Time next = housekeep(now);

  const uint64_t received = counters_.messages_received.get();
  if (std::exchange(received_at_last_look_, received) != received_before) grace_ = kGraceLooks;
  // A program that lately took messages itself is only busy. Any other waits for this thread, since
  // it polls after a message has come and never as it comes.
  const bool is_busy = received != received_before && grace_ != 0;
  const bool relied_on = received != received_before && grace_ == 0;
  if (grace_ != 0) --grace_;
  if ((std::exchange(gate_.polled, false) || is_busy) && wanted() == Arming::none) {
    tick_ = relied_on ? kFirstTick : std::min<Clock::duration>(2 * tick_, kLongestTick);
    return std::min(next, now + tick_);
  }
  if (fired) announce_unsure();
  // The program has stopped asking for solicited events, and an idle process must cost nothing.
  if (tick_ == kLongestDeafTick && wanted() == Arming::none) serves_solicited_ = false;
  const bool hears_all = arm_lanes();
  progress();
  if (fired) announce_unsure();
  if (hears_all || counters_.messages_received.get() != received_before) {
    tick_ = kFirstTick;
  } else {
    tick_ = std::min<Clock::duration>(2 * tick_, kLongestDeafTick);
  }
  return hears_all ? next : std::min(next, now + tick_);
}

}  // namespace verbshim
