#include "emul/progress/cq_notifier.h"

#include <sched.h>

#include <cstring>

#include "common/log.h"
#include "emul/device/loopback.h"

namespace verbshim {
namespace {

constexpr std::chrono::milliseconds kMaxDeliveryTime{100};
constexpr std::chrono::milliseconds kQuickRetry{10};
constexpr std::chrono::seconds kSlowRetry{1};

}  // namespace

struct CqNotifier::Connection {
  Connection(const Device& device, ibv_cq* target, uint8_t ack_timeout)
      : pd(device.alloc_pd()),
        send_cq(device.create_cq(2 * Loopback::kDepth, nullptr)),
        loopback(device, pd.get(), send_cq.get(), target, ack_timeout) {}

  Owned<ibv_pd> pd;
  Owned<ibv_cq> send_cq;
  Loopback loopback;
};

CqNotifier::CqNotifier(DeviceContext& ctx, ibv_cq* cq)
    : ctx_(ctx), device_(ctx.device), has_channel_(cq->channel != nullptr), cq_(cq) {
  if (has_channel_ && !ctx.options.pool_standby.empty()) fallback_.emplace(cq);
}

CqNotifier::~CqNotifier() {
  if (reactor_ != nullptr) reactor_->remove(*this);
}

void CqNotifier::acquire() {
  if (!has_channel_) return;
  const Guard setup(setup_);
  connect();
  if (users_ == 0) {
    Reactor& reactor = Reactor::instance();
    reactor.add(*this);
    const Guard guard(lock_);
    reactor_ = &reactor;
    if (owed_) reactor.wake(*this);
  }
  ++users_;
}

void CqNotifier::release() {
  if (!has_channel_) return;
  const Guard setup(setup_);
  if (--users_ != 0) return;
  std::unique_lock guard(lock_);
  Reactor& reactor = *std::exchange(reactor_, nullptr);
  guard.unlock();
  reactor.remove(*this);
}

void CqNotifier::disconnect() {
  note_event();
  const Guard connecting(connecting_);
  std::unique_lock guard(lock_);
  const std::unique_ptr<Connection> old = std::move(connection_);
  guard.unlock();
  flushed_.reset();
}

void CqNotifier::move_to(ibv_cq* cq) {
  await_delivery();
  const Guard connecting(connecting_);
  cq_ = cq;
  const Guard guard(lock_);
  broken_ = true;
}

void CqNotifier::connect() try {
  if (!ctx_.capabilities.loops_back()) return;
  const Guard connecting(connecting_);
  const Guard guard(lock_);
  if (connection_ && !broken_) return;
  std::unique_ptr<Connection> connection = std::move(connection_);
  {
    const Unlocked unlocked(lock_);
    connection.reset();
    // A port that is down may drop the message, and the event would then wait for the time-out.
    if (outlives_device() && !is_up(device_)) return;
    connection = std::make_unique<Connection>(
        device_, cq_, outlives_device() ? Loopback::kShortTimeout : Loopback::kLongTimeout);
  }
  connection_ = std::move(connection);
  broken_ = false;
  in_flight_ = 0;
} catch (const std::exception& error) {
  log(LogLevel::info, "%s: no loopback path for completion events yet: %s", device_.name(),
      error.what());
}

// Returns whether the connection works.
bool CqNotifier::reap() {
  if (!connection_ || broken_) return false;
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): an output.
  std::array<ibv_wc, Loopback::kDepth> done;
  const int count = device_.ops.poll_cq(connection_->send_cq.get(), done.size(), done.data());
  const auto failed = [](const ibv_wc& wc) { return wc.status != IBV_WC_SUCCESS; };
  broken_ = count < 0 || std::any_of(done.begin(), done.begin() + count, failed);
  if (!broken_) in_flight_ -= count;
  return !broken_;
}

bool CqNotifier::send() {
  if (!reap()) return false;
  ++in_flight_;
  ++unpolled_;
  const Loopback& loopback = connection_->loopback;
  broken_ = post_empty_receive(device_, loopback.receiver(), wr_id()) != 0 ||
            post_empty_send(device_, loopback.sender()) != 0;
  return !broken_;
}

void CqNotifier::notify(bool awaited) {
  const NoCancel no_cancel;
  const Guard guard(lock_);
  if (fallback_ && fallback_->raise()) {
    owed_ = false;
    in_flight_ = 0;
    return;
  }
  owed_ = !send();
  awaited_ = awaited;
  if (owed_ && reactor_ != nullptr) reactor_->wake(*this);
}

// Called under the lock, which it lets go.
bool CqNotifier::flush() try {
  ++unpolled_;
  const Unlocked unlocked(lock_);
  const Guard connecting(connecting_);
  // The last one's event has been raised, or the program would not have armed the CQ again.
  flushed_.reset();
  if (!flush_pd_) flush_pd_ = device_.alloc_pd();
  flushed_ = flush_a_receive(device_, flush_pd_.get(), cq_, wr_id());
  return true;
} catch (const std::exception& error) {
  flush_error_ = errno_of(error);
  return false;
}

Time CqNotifier::on_wake(Time now) {
  connect();
  const Guard guard(lock_);
  if (!std::exchange(owed_, false) || send() || flush()) return kNever;
  owed_ = true;
  if (awaited_ && !outlives_device() && !std::exchange(warned_, true)) {
    log(LogLevel::error,
        "%s: cannot raise a completion event: the device neither connects to itself nor flushes a "
        "new queue pair (%s). It needs an active port with an address",
        device_.name(), strerror(flush_error_));
    return now + kQuickRetry;
  }
  return now + kSlowRetry;
}

bool CqNotifier::note_polled() {
  const Guard guard(lock_);
  if (unpolled_ == 0) return false;
  // The device has done its part, so any event that was due is on the channel.
  if (--unpolled_ == 0) note_event();
  return true;
}

void CqNotifier::cancel_or_await() {
  {
    const Guard guard(lock_);
    owed_ = false;
  }
  await_delivery();
}

bool CqNotifier::await_delivery() {
  const Guard guard(lock_);
  if (unpolled_ == 0 || in_flight_ == 0) return unpolled_ != 0;
  const Time deadline = Clock::now() + kMaxDeliveryTime;
  while (reap() && in_flight_ != 0 && Clock::now() < deadline) {
    const Unlocked unlocked(lock_);
    sched_yield();
  }
  return unpolled_ != 0;
}

}  // namespace verbshim
