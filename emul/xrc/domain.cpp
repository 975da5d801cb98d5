#include "emul/xrc/domain.h"

#include <sys/eventfd.h>

namespace verbshim {
namespace {

constexpr auto kRecheckInterval = 500ms;

}  // namespace

XrcDomain::XrcDomain(DeviceContext& ctx, int fd, int oflags)
    : visible_{{ctx.device.context()}, this},
      ctx_(ctx),
      reactor_(Reactor::instance()),
      fds_(enter(fd, oflags)),
      table_(fds_[0].get()) {
  reactor_.add(*this);
  try {
    reactor_.watch(*this, changes_fd(), true);
    if (locator_) reactor_.watch(*this, locator_->socket());
  } catch (const std::exception&) {
    leave_reactor();
    throw;
  }
}

XrcDomain::~XrcDomain() { leave_reactor(); }

void XrcDomain::leave_reactor() {
  reactor_.unwatch(changes_fd());
  if (locator_) reactor_.unwatch(locator_->socket());
  reactor_.remove(*this);
}

DomainFds XrcDomain::enter(int fd, int oflags) {
  if (fd != -1) {
    if (auto existing = locator_.emplace(fd, ctx_.device.name()).enter(oflags)) {
      return std::move(*existing);
    }
  }
  return {TargetTable::create_memory(), Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))};
}

void XrcDomain::announce_change() const {
  const NoCancel no_cancel;
  eventfd_write(changes_fd(), 1);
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
  announce_change();
}

void XrcDomain::modify_target(uint32_t number, const ibv_qp_attr& attr, int mask) {
  const Guard guard(lock_);
  table_.modify(number, ctx_.device.limits().phys_port_cnt, attr, mask);
  announce_change();
}

ibv_qp_attr XrcDomain::query_target(uint32_t number) {
  const Guard guard(lock_);
  return table_.attributes(number);
}

void XrcDomain::fail_target(uint32_t number, ibv_event_type cause) {
  const Guard guard(lock_);
  table_.fail_target(number, cause);
  announce_change();
}

Admission XrcDomain::admit(uint32_t recv_qpn, uint32_t source) {
  const Guard guard(lock_);
  const TargetTable::Slot& slot = table_.slot(recv_qpn);
  Admission admission{.is_local = !locator_,
                      .qp_num = recv_qpn,
                      .version_seen = slot.changes,
                      .version = &slot.changes};
  const TargetState target = slot.state;
  if (recv_qpn == 0 || target.number != recv_qpn) {
    admission.status = wire::Status::invalid;
  } else if (target.state > IBV_QPS_RTS || !table_.is_alive(recv_qpn)) {
    admission.status = wire::Status::gone;
  } else if (target.state < IBV_QPS_RTR || target.dest_qp_num != source) {
    // Hardware drops such requests without a word, until the sender runs out of retries.
    admission.status = wire::Status::not_ready;
  } else {
    admission.status = wire::Status::ok;
    admission.access = target.access;
    admission.rnr_timer = target.rnr_timer;
    if (!table_.is_held_here(recv_qpn) &&
        std::ranges::find(remote_targets_, recv_qpn) == remote_targets_.end()) {
      remote_targets_.push_back(recv_qpn);
      if (remote_targets_.size() == 1) reactor_.wake(*this);
    }
  }
  return admission;
}

Time XrcDomain::on_wake(Time now) {
  if (locator_) locator_->serve(fds_);
  const Guard guard(lock_);
  for (auto& [qp, handle] : handles_) {
    const TargetTable::Slot& slot = table_.slot(handle.number);
    const uint32_t failures = slot.failures;
    if (std::exchange(handle.failures_reported, failures) == failures) continue;
    const uint32_t cause = slot.cause;
    if (cause == IBV_EVENT_QP_ACCESS_ERR || cause == IBV_EVENT_QP_REQ_ERR) {
      ctx_.events->raise(static_cast<ibv_event_type>(cause), qp);
    }
    ctx_.events->raise(IBV_EVENT_QP_LAST_WQE_REACHED, qp);
  }
  if (now >= recheck_at_) {
    for (const uint32_t number : remote_targets_) ++table_.slot(number).changes;
    remote_targets_.clear();
    recheck_at_ = kNever;
  } else if (recheck_at_ == kNever && !remote_targets_.empty()) {
    recheck_at_ = now + kRecheckInterval;
  }
  return recheck_at_;
}

}  // namespace verbshim
