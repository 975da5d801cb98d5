#include "emul/xrc/sender_qp.h"

#include "common/log.h"
#include "emul/qp/qp_states.h"
#include "emul/xrc/target_table.h"

namespace verbshim {
namespace {

constexpr uint8_t kRetryForever = 7;
// Retrying here is software at both ends, so the shortest of hardware's times would never be met.
constexpr Clock::duration kMinRnrTimeout = 50ms;
constexpr Clock::duration kMinTimeout = 1s;

// Nothing on the node knows this number but its peer's receive queue pair.
uint32_t next_number() {
  static std::atomic<uint32_t> count{0};
  static const auto first = static_cast<uint32_t>(random_id() >> 40);
  // A forked child must not count along with its parent and siblings.
  const uint32_t offset = first + static_cast<uint32_t>(getpid()) * 0x9e3779b1U;
  return kFirstXrcSender + (offset + count++) % (kEndOfXrcNumbers - kFirstXrcSender);
}

// InfiniBand's RNR timer: 0.01 ms for code 1, half as much again or so at each step, and 0 longest.
Clock::duration rnr_delay(uint32_t code) {
  code %= 32;
  if (code == 0) code = 32;
  return (code % 2 == 0 || code == 1 ? 10us : 15us) * (1U << (code / 2));
}

ibv_qp_init_attr_ex& without_receives(ibv_qp_init_attr_ex& attr) {
  attr.cap.max_recv_wr = attr.cap.max_recv_sge = 0;
  return attr;
}

}  // namespace

XrcSenderQp::XrcSenderQp(std::shared_ptr<Pool> pool, CompletionQueue& send_cq,
                         ibv_qp_init_attr_ex& attr)
    : PooledSendQp(std::move(pool), wire::Service::xrc, send_cq, without_receives(attr)) {
  proxy_.qp.recv_cq = nullptr;
  proxy_.qp.srq = nullptr;
  proxy_.qp.qp_num = number = next_number();
  stops_on_error = true;
  queue.allow_windows();
}

XrcSenderQp::~XrcSenderQp() {
  const Guard guard(pool_->lock());
  attr_.qp_state = IBV_QPS_RESET;
  reset_sender();
}

void XrcSenderQp::reset_sender() {
  held_ = nullptr;
  const std::unique_ptr<WindowQueue> windows = std::move(windows_);
  if (windows) windows->flush();
  const ScopeExit close_windows([&] {
    if (windows) windows->close();
  });
  pool_->reset(static_cast<TxEndpoint&>(*this));
}

// It lets go of the lock meanwhile, so the caller checks the queue pair again.
void XrcSenderQp::open_windows() {
  if (windows_ || attr_.qp_state != IBV_QPS_RTS) return;
  TxEndpoint& self = *this;
  auto made = std::make_unique<WindowQueue>(*pool_, self, cap_.max_send_wr);
  if (windows_) return made->close();
  windows_ = std::move(made);
}

[[gnu::noinline]] int XrcSenderQp::add_local(const ibv_send_wr& wr) {
  open_windows();
  if (!can_send()) return EINVAL;
  if (queue.room() == 0) return ENOMEM;
  if (windows_) windows_->add(wr);
  return 0;
}

inline int XrcSenderQp::add(const ibv_send_wr& wr) {
  const bool simple = queue.is_simple(wr);
  if (const int error = simple ? 0 : queue.check(wr)) return error;
  if (const int error = simple || !SendQueue::is_local(wr.opcode) ? 0 : add_local(wr)) return error;
  SendWqe& wqe = queue.add(order, wr, simple);
  if (held_ == nullptr) held_ = &wqe;
  wqe.record.qkey = 0;
  wqe.target = wr.qp_type.xrc.remote_srqn;
  return 0;
}

int XrcSenderQp::add_all(std::span<const Work> batch) {
  if (std::ranges::any_of(batch, [](const Work& w) { return SendQueue::is_local(w.wr.opcode); })) {
    open_windows();
    if (const int error = can_send() ? queue.check(batch) : EINVAL) return error;
  }
  for (const Work& work : batch) add(work.wr);
  return 0;
}

// A WQE for another SRQ, or for a window, waits until all before it are complete. Returns whether
// the first held one is now ready for `last_flow`.
[[gnu::noinline]] bool XrcSenderQp::start_next() try {
  if (order.oldest != held_) return false;
  if ((held_->traits & SendWqe::kLocal) != 0) {
    last_flow = nullptr;
    windows_->start(*std::exchange(held_, held_->later));
    return false;
  }
  pool_->transport().tx_flows.flow_to(*this, path_, held_->target);
  return true;
} catch (const std::exception&) {
  pool_->transport().scheduler.complete(order, *held_, IBV_WC_LOC_QP_OP_ERR);
  return false;
}

// Hands WQEs to their flows.
inline void XrcSenderQp::end_post() {
  if (attr_.qp_state == IBV_QPS_ERR) [[unlikely]] {
    return enter_error();
  }
  while (held_ != nullptr) {
    if (last_flow == nullptr || last_flow->key.number != held_->target ||
        (held_->traits & SendWqe::kLocal) != 0) [[unlikely]] {
      if (!start_next()) return;
    }
    SendWqe& wqe = *std::exchange(held_, held_->later);
    pool_->transport().enqueue(*last_flow, wqe, held_ == nullptr);
  }
}

void XrcSenderQp::retired(ibv_wc_status error) {
  if (attr_.qp_state != IBV_QPS_RTS) return;
  if (error != IBV_WC_SUCCESS) return enter_error();
  end_post();
}

void XrcSenderQp::enter_error() {
  attr_.qp_state = attr_.cur_qp_state = IBV_QPS_ERR;
  held_ = nullptr;
  if (windows_) windows_->flush();
  pool_->transport().tx_flows.flush(*this);
}

Clock::duration XrcSenderQp::timeout_for(wire::Status status, uint32_t rnr_timer) const {
  if (status == wire::Status::no_receive) {
    if (attr_.rnr_retry == 0) return Clock::duration::zero();
    if (attr_.rnr_retry >= kRetryForever) return Clock::duration::max();
    return std::max(kMinRnrTimeout, attr_.rnr_retry * rnr_delay(rnr_timer));
  }
  if (status != wire::Status::not_ready || attr_.timeout == 0) return Clock::duration::max();
  const Clock::duration each_try = 4096ns * (int64_t{1} << (attr_.timeout % 32));
  return std::max(kMinTimeout, each_try * (attr_.retry_cnt % 8 + 1));
}

void XrcSenderQp::modify(ibv_qp_attr& attr, int mask) {
  std::unique_lock guard(pool_->lock());
  ibv_qp_attr next = attr_;
  guard.unlock();
  const uint8_t ports = ctx_.device.limits().phys_port_cnt;
  apply_modification(IBV_QPT_XRC_SEND, ports, next, attr, mask);
  Path path;
  if ((mask & IBV_QP_AV) != 0) {
    path = resolve_path(ctx_.device, attr.ah_attr);
    if (next.pkey_index != 0) path.refusal = kOtherPartition;
    if (path.refusal != nullptr) {
      log(LogLevel::error, "%s: XRC cannot use this address: %s", ctx_.device.name(), path.refusal);
      fail(EHOSTUNREACH);
    }
    // Not sooner: libfabric makes a score of these just to learn their limits.
    pool_->open();
  }

  guard.lock();
  pool_->progress();
  // An error may have come meanwhile.
  apply_modification(IBV_QPT_XRC_SEND, ports, attr_, attr, mask);
  if ((mask & IBV_QP_AV) != 0) {
    path_ = path;
    recv_qpn = attr.dest_qp_num;
  }
  if (attr_.qp_state == IBV_QPS_RESET) reset_sender();
  end_post();
  pool_->transport().transmit();
}

}  // namespace verbshim
