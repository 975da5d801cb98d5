#include "emul/xrc/domain.h"

#include <sys/eventfd.h>

#include <algorithm>

namespace verbshim {
namespace {

using namespace std::chrono_literals;

constexpr auto kTrust = 500ms;

}  // namespace

XrcDomain::XrcDomain(Host& host, int fd, int oflags)
    : shown_{{host.device.context()}, this},
      host_(host),
      reactor_(Reactor::instance()),
      fds_(enter(fd, oflags)),
      table_(fds_[0].get()) {
  reactor_.add(*this);
  try {
    reactor_.watch_edges(*this, bell());
    if (rendezvous_) reactor_.watch(*this, rendezvous_->socket());
  } catch (const std::exception&) {
    leave_reactor();
    throw;
  }
}

XrcDomain::~XrcDomain() { leave_reactor(); }

void XrcDomain::leave_reactor() {
  reactor_.unwatch(bell());
  if (rendezvous_) reactor_.unwatch(rendezvous_->socket());
  reactor_.remove(*this);
}

DomainFds XrcDomain::enter(int fd, int oflags) {
  if (fd != -1) {
    if (auto existing = rendezvous_.emplace(fd, host_.device.name()).enter(oflags)) {
      return std::move(*existing);
    }
  }
  return {TargetTable::create_memory(), Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))};
}

void XrcDomain::ring() const {
  const NoCancel no_cancel;
  eventfd_write(bell(), 1);
}

uint32_t XrcDomain::open_target(ibv_qp& handle, uint32_t number) {
  const Guard guard(lock_);
  if (number == 0) {
    number = table_.create();
  } else {
    table_.open(number);
  }
  try {
    handles_[&handle] = {number, table_.slot(number).failures};
  } catch (const std::exception&) {
    table_.release(number);
    throw;
  }
  return number;
}

void XrcDomain::close_target(ibv_qp& handle) {
  const Guard guard(lock_);
  table_.release(handles_.extract(&handle).mapped().number);
  ring();
}

void XrcDomain::modify_target(uint32_t number, const ibv_qp_attr& attr, int mask) {
  const Guard guard(lock_);
  table_.modify(number, host_.device.limits().phys_port_cnt, attr, mask);
  ring();
}

ibv_qp_attr XrcDomain::query_target(uint32_t number) {
  const Guard guard(lock_);
  return table_.attributes(number);
}

void XrcDomain::fail_target(uint32_t number, ibv_event_type cause) {
  const Guard guard(lock_);
  table_.fail_target(number, cause);
  ring();
}

Admission XrcDomain::admit(uint32_t via, uint32_t source) {
  const Guard guard(lock_);
  const TargetTable::Slot& slot = table_.slot(via);
  Admission admission{.qp_num = via, .seen = slot.changes, .guard = &slot.changes};
  const TargetState target = slot.state;
  if (via == 0 || target.number != via) {
    admission.verdict = wire::Verdict::invalid;
  } else if (target.state > IBV_QPS_RTS || !table_.is_alive(via)) {
    admission.verdict = wire::Verdict::gone;
  } else if (target.state < IBV_QPS_RTR || target.dest_qp_num != source) {
    // Hardware drops such requests without a word, until the sender runs out of retries.
    admission.verdict = wire::Verdict::not_ready;
  } else {
    admission.verdict = wire::Verdict::ok;
    admission.access = target.access;
    admission.rnr_timer = target.rnr_timer;
    if (!table_.is_held_here(via) && std::ranges::find(on_trust_, via) == on_trust_.end()) {
      on_trust_.push_back(via);
      if (on_trust_.size() == 1) reactor_.wake(*this);
    }
  }
  return admission;
}

Time XrcDomain::on_wake(Time now) {
  if (rendezvous_) rendezvous_->serve(fds_);
  const Guard guard(lock_);
  for (auto& [qp, handle] : handles_) {
    const TargetTable::Slot& slot = table_.slot(handle.number);
    const uint32_t failures = slot.failures;
    if (std::exchange(handle.failures_reported, failures) == failures) continue;
    const uint32_t cause = slot.cause;
    if (cause == IBV_EVENT_QP_ACCESS_ERR || cause == IBV_EVENT_QP_REQ_ERR) {
      host_.events->raise(static_cast<ibv_event_type>(cause), qp);
    }
    host_.events->raise(IBV_EVENT_QP_LAST_WQE_REACHED, qp);
  }
  if (now >= trust_ends_) {
    for (const uint32_t number : on_trust_) ++table_.slot(number).changes;
    on_trust_.clear();
    trust_ends_ = kNever;
  } else if (trust_ends_ == kNever && !on_trust_.empty()) {
    trust_ends_ = now + kTrust;
  }
  return trust_ends_;
}

}  // namespace verbshim
