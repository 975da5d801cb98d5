#include "emul/srq/qp_error_monitor.h"

#include <thread>

namespace verbshim {
namespace {

// Soft-RoCE completes a receive before it acknowledges it. Failing the queue pair in between would
// leave the sender with no answer, for ever if its retries are unlimited.
constexpr std::chrono::milliseconds kAckTime{2};
constexpr std::chrono::milliseconds kFlushTimeout{100};
constexpr std::chrono::milliseconds kCheckInterval{40};
constexpr uint8_t kChecks = 8;

}  // namespace

void QpErrorMonitor::schedule(Member& member, Clock::duration delay) {
  member.due = Clock::now() + delay;
  List<Member, Monitored>::remove(member);
  scheduled_.push_back(member);
  if (member.due >= next_) return;
  next_ = member.due;
  listener_.check_scheduled();
}

void QpErrorMonitor::forget(Member& member) {
  List<Member, Monitored>::remove(member);
  member.rejecting = member.refused = member.flushing = false;
  member.checks_left = 0;
}

void QpErrorMonitor::fail(Member& member) {
  if (const auto failure = std::exchange(member.failure, std::nullopt)) {
    member.cq->push(*failure, Solicited::yes);
  }
  if (member.state == Member::State::receiving) {
    member.state = Member::State::failed;
    if (member.proxy != nullptr) ctx_.events->raise(IBV_EVENT_QP_LAST_WQE_REACHED, member.proxy);
  }
  listener_.member_failed(member);
}

void QpErrorMonitor::reject(Member& member, const ibv_wc& failure) {
  member.rejecting = true;
  if (member.state != Member::State::receiving) return member.cq->push(failure, Solicited::yes);
  // A program that polls the failure must find the queue pair in the error state.
  member.failure = failure;
  schedule(member, kAckTime);
}

void QpErrorMonitor::finish_rejection(ControlSection& section, Member& member) {
  if (!member.failure) return;
  section.unlocked([] { std::this_thread::sleep_for(kAckTime); });
  move_to_error(section, member);
  fail(member);
}

void QpErrorMonitor::note_error(Member& member) {
  listener_.drain_completions();
  if (member.state == Member::State::idle) member.state = Member::State::receiving;
  if (member.posted == 0 || member.state == Member::State::failed) return fail(member);
  // Its first flushed receive follows its last good one, and says the same.
  if (!std::exchange(member.flushing, true)) schedule(member, kFlushTimeout);
}

void QpErrorMonitor::note_refusal(Member& member) {
  // With receives posted, their flush will tell.
  if (member.posted != 0 || !member.stale.empty() || member.failure) return;
  if (!std::exchange(member.refused, true)) schedule(member, {});
}

void QpErrorMonitor::suspect(Member& member) {
  if (member.state != Member::State::receiving || member.failure || member.flushing) return;
  member.checks_left = kChecks;
  schedule(member, {});
}

void QpErrorMonitor::check(ControlSection& section, Time now) {
  // The lock is let go on the way, and the list may change meanwhile.
  scheduled_.for_each([&](Member& member) {
    if (member.due > now) return;
    List<Member, Monitored>::remove(member);
    overdue_.push_back(member);
  });
  while (!overdue_.empty()) examine(section, overdue_.pop_front());
  next_ = kNever;
  for (const Member& member : scheduled_) next_ = std::min(next_, member.due);
}

void QpErrorMonitor::examine(ControlSection& section, Member& member) {
  const bool was_rejecting = member.failure.has_value();
  listener_.drain_completions();
  if (member.state != Member::State::receiving || was_rejecting != member.failure.has_value()) {
    return;
  }
  // A member that twice takes no receive would be deaf for good, and is better failed in the open.
  if (member.refused) listener_.refill(member);
  const bool deaf = std::exchange(member.refused, false) && member.posted == 0;
  if (member.failure || deaf) move_to_error(section, member);
  if (was_rejecting || deaf || member.flushing) return fail(member);
  if (member.checks_left == 0) return;

  if (seems_alive(section, member)) {
    if (--member.checks_left != 0 && !member.failure) schedule(member, kCheckInterval);
    return;
  }
  // Soft-RoCE flushes what was posted after a failure only when it is told again.
  if (member.posted != 0) move_to_error(section, member);
  note_error(member);
}

void QpErrorMonitor::move_to_error(ControlSection& section, const Member& member) const {
  section.unlocked([&] { return ctx_.device.move_to(member.qp, IBV_QPS_ERR); });
}

bool QpErrorMonitor::seems_alive(ControlSection& section, const Member& member) const {
  ibv_qp_attr attr{};
  ibv_qp_init_attr init{};
  const auto query = [&] { return ctx_.device.query(member.qp, attr, IBV_QP_STATE, init); };
  if (section.unlocked(query) != 0 || attr.qp_state == IBV_QPS_RESET) {
    // The device does not tell, though mana's provider keeps this field true.
    if (std::atomic_ref(member.qp->state).load(std::memory_order_relaxed) == IBV_QPS_ERR)
      return false;
    // UC and UD stop only their send queue.
    return member.lossy() || member.posted != 0 || member.was_reset;
  }
  return attr.qp_state != IBV_QPS_ERR;
}

}  // namespace verbshim
