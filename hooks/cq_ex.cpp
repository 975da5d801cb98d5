#include "hooks/cq_ex.h"

#include "hooks/context.h"

namespace verbshim {

ExtendedPoller& ExtendedPoller::of(ibv_cq_ex* cq) {
  return *Context::of(cq->context).cqs.find(cq->handle)->extended;
}

// Calls `visit` with each reader of ibv_cq_ex and the field that holds its value.
template <typename Visit>
void ExtendedPoller::for_each_reader(Visit visit) {
  visit.template operator()<&ibv_cq_ex::read_opcode, &Completion::opcode>();
  visit.template operator()<&ibv_cq_ex::read_vendor_err, &Completion::vendor_err>();
  visit.template operator()<&ibv_cq_ex::read_byte_len, &Completion::byte_len>();
  visit.template operator()<&ibv_cq_ex::read_imm_data, &Completion::imm_data>();
  visit.template operator()<&ibv_cq_ex::read_qp_num, &Completion::qp_num>();
  visit.template operator()<&ibv_cq_ex::read_src_qp, &Completion::src_qp>();
  visit.template operator()<&ibv_cq_ex::read_wc_flags, &Completion::wc_flags>();
  visit.template operator()<&ibv_cq_ex::read_slid, &Completion::slid>();
  visit.template operator()<&ibv_cq_ex::read_sl, &Completion::sl>();
  visit.template operator()<&ibv_cq_ex::read_dlid_path_bits, &Completion::dlid_path_bits>();
  visit.template operator()<&ibv_cq_ex::read_completion_ts, &Completion::timestamp>();
  visit.template operator()<&ibv_cq_ex::read_completion_wallclock_ns, &Completion::wallclock_ns>();
  visit.template operator()<&ibv_cq_ex::read_cvlan, &Completion::cvlan>();
  visit.template operator()<&ibv_cq_ex::read_flow_tag, &Completion::flow_tag>();
}

void ExtendedPoller::take_over() {
  for_each_reader([this]<auto kReader, auto kField>() {
    using Result = decltype((vendor_.*kReader)(nullptr));
    cq_.*kReader = [](ibv_cq_ex* cq) -> Result {
      const ExtendedPoller& self = of(cq);
      if (self.in_batch()) return self.current_.*kField;
      return self.vendor_.*kReader != nullptr ? (self.vendor_.*kReader)(cq) : Result{};
    };
  });
  cq_.end_poll = [](ibv_cq_ex* cq) {
    ExtendedPoller& self = of(cq);
    self.in_batch() ? self.end() : self.vendor_.end_poll(cq);
  };
  cq_.next_poll = [](ibv_cq_ex* cq) {
    ExtendedPoller& self = of(cq);
    return self.in_batch() ? self.advance() : self.vendor_.next_poll(cq);
  };
  // Last, so that no batch of ours can meet a reader of the vendor's.
  std::atomic_ref(cq_.start_poll).store([](ibv_cq_ex* cq, ibv_poll_cq_attr* attr) {
    return of(cq).start(*attr);
  });
}

int ExtendedPoller::start(const ibv_poll_cq_attr& attr) {
  if (attr.comp_mask != 0) return EINVAL;
  std::unique_lock guard(batch_);
  if (const int error = advance()) return error;
  owner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  guard.release();
  return 0;
}

void ExtendedPoller::end() {
  owner_.store({}, std::memory_order_relaxed);
  batch_.unlock();
}

// The sides take turns, so that neither starves the other.
int ExtendedPoller::advance() try {
  const int error = emulated_first_ ? try_emulated() : try_vendor();
  if (error != ENOENT) return error;
  return emulated_first_ ? try_vendor() : try_emulated();
} catch (const std::exception& error) {
  return errno_of(error);
}

// The vendor's batch ends at once. Its lock would otherwise be held while the program posts, and
// vendors take that lock to arm the CQ or fail a queue pair, which the plugin does under its own.
int ExtendedPoller::try_vendor() {
  if (queue_.growable() != nullptr) return try_growable();
  do {
    ibv_poll_cq_attr attr{};
    if (const int error = vendor_.start_poll(&cq_, &attr)) return error;
    current_ = {};
    current_.wr_id = cq_.wr_id;
    current_.status = cq_.status;
    for_each_reader([this]<auto kReader, auto kField>() {
      if (vendor_.*kReader != nullptr) current_.*kField = (vendor_.*kReader)(&cq_);
    });
    vendor_.end_poll(&cq_);
  } while (!queue_.inspect(current_));
  emulated_first_ = true;
  return 0;
}

int ExtendedPoller::try_growable() {
  current_ = {};
  const int found = queue_.poll_vendor(1, &current_);
  return found == 1 ? show_current(true) : found == 0 ? ENOENT : EIO;
}

int ExtendedPoller::try_emulated() {
  // Otherwise poll_emulated() would take the vendor's completion, without the device's fields.
  if (queue_.has_queued() && queue_.vendor_goes_first() && try_vendor() == 0) return 0;
  current_ = {};
  return queue_.poll_emulated(1, &current_) == 0 ? ENOENT : show_current(false);
}

int ExtendedPoller::show_current(bool is_the_vendors) {
  cq_.wr_id = current_.wr_id;
  cq_.status = current_.status;
  emulated_first_ = is_the_vendors;
  return 0;
}

}  // namespace verbshim
