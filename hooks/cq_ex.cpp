#include "hooks/cq_ex.h"

#include "hooks/context.h"

namespace verbshim {

ExtendedPoller& ExtendedPoller::of(ibv_cq_ex* cq) {
  return *Context::of(cq->context).cqs.find(cq->handle)->extended;
}

// kField is null for what only the device can know, which emulated completions show as zero.
template <auto kReader, auto kField>
void ExtendedPoller::take_over_reader() {
  using Result = decltype((vendor_.*kReader)(nullptr));
  cq_.*kReader = [](ibv_cq_ex* cq) -> Result {
    const ExtendedPoller& self = of(cq);
    if (!self.shows_emulated()) {
      return self.vendor_.*kReader != nullptr ? (self.vendor_.*kReader)(cq) : Result{};
    }
    if constexpr (std::is_null_pointer_v<decltype(kField)>) {
      return Result{};
    } else {
      return self.current_.*kField;
    }
  };
}

void ExtendedPoller::take_over() {
  take_over_reader<&ibv_cq_ex::read_opcode, &ibv_wc::opcode>();
  take_over_reader<&ibv_cq_ex::read_vendor_err, &ibv_wc::vendor_err>();
  take_over_reader<&ibv_cq_ex::read_byte_len, &ibv_wc::byte_len>();
  take_over_reader<&ibv_cq_ex::read_imm_data, &ibv_wc::imm_data>();
  take_over_reader<&ibv_cq_ex::read_qp_num, &ibv_wc::qp_num>();
  take_over_reader<&ibv_cq_ex::read_src_qp, &ibv_wc::src_qp>();
  take_over_reader<&ibv_cq_ex::read_wc_flags, &ibv_wc::wc_flags>();
  take_over_reader<&ibv_cq_ex::read_slid, &ibv_wc::slid>();
  take_over_reader<&ibv_cq_ex::read_sl, &ibv_wc::sl>();
  take_over_reader<&ibv_cq_ex::read_dlid_path_bits, &ibv_wc::dlid_path_bits>();
  take_over_reader<&ibv_cq_ex::read_completion_ts, nullptr>();
  take_over_reader<&ibv_cq_ex::read_completion_wallclock_ns, nullptr>();
  take_over_reader<&ibv_cq_ex::read_cvlan, nullptr>();
  take_over_reader<&ibv_cq_ex::read_flow_tag, nullptr>();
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
  close_vendor();
  owner_.store({}, std::memory_order_relaxed);
  batch_.unlock();
}

void ExtendedPoller::close_vendor() {
  if (std::exchange(vendor_open_, false)) vendor_.end_poll(&cq_);
}

// The sides take turns, so that neither starves the other.
int ExtendedPoller::advance() try {
  close_vendor();
  const int error = emulated_first_ ? try_emulated() : try_vendor();
  if (error != ENOENT) return error;
  return emulated_first_ ? try_vendor() : try_emulated();
} catch (const std::exception& error) {
  return errno_of(error);
}

// Each completion gets a batch of its own: vendors differ on what may follow a failed next_poll.
int ExtendedPoller::try_vendor() {
  const auto qp_num_of = [](void* poller) {
    auto& self = *static_cast<ExtendedPoller*>(poller);
    return self.vendor_.read_qp_num != nullptr ? self.vendor_.read_qp_num(&self.cq_) : 0;
  };
  for (;;) {
    ibv_poll_cq_attr attr{};
    if (const int error = vendor_.start_poll(&cq_, &attr)) return error;
    vendor_open_ = true;
    if (queue_.inspect(cq_.wr_id, cq_.status, qp_num_of, this)) break;
    close_vendor();
  }
  emulated_first_ = true;
  return 0;
}

int ExtendedPoller::try_emulated() {
  if (queue_.poll_emulated(1, &current_) == 0) return ENOENT;
  cq_.wr_id = current_.wr_id;
  cq_.status = current_.status;
  emulated_first_ = false;
  return 0;
}

}  // namespace verbshim
