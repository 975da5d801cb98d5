#include "emul/device/capabilities.h"

#include <thread>

#include "common/clock.h"
#include "emul/device/loopback.h"

namespace verbshim {
namespace {

constexpr uint32_t kShortInlineBytes = 16;
// No WQE holds this much, so a device that grants it has not read the field.
constexpr uint32_t kImpossibleInlineBytes = 1 << 20;
constexpr std::chrono::milliseconds kLoopbackTimeout{500};
constexpr std::chrono::microseconds kTrialPollInterval{20};

// What a queue pair needs.
struct TrialBench {
  explicit TrialBench(const Device& on)
      : device(on), pd(on.alloc_pd()), cq(on.create_cq(2 * Loopback::kDepth, nullptr)) {}

  // Returns the inline bytes that were granted.
  [[nodiscard]] uint32_t create_qp(uint32_t inline_bytes) const {
    ibv_qp_cap cap{1, 1, 1, 1, inline_bytes};
    device.create_hidden_qp(pd.get(), cq.get(), cq.get(), cap).reset();
    return cap.max_inline_data;
  }

  // Returns the first completion, if a successful one comes in time.
  [[nodiscard]] std::optional<ibv_wc> await(std::chrono::milliseconds timeout) const {
    const auto deadline = Clock::now() + timeout;
    for (;;) {
      const bool is_late = Clock::now() > deadline;
      ibv_wc wc{};
      if (device.ops.poll_cq(cq.get(), 1, &wc) > 0) {
        return wc.status == IBV_WC_SUCCESS ? std::optional(wc) : std::nullopt;
      }
      if (is_late) return std::nullopt;
      std::this_thread::sleep_for(kTrialPollInterval);
    }
  }

  const Device& device;
  Owned<ibv_pd> pd;
  Owned<ibv_cq> cq;
};

// Returns false if the device says that it cannot do this, which pvrdma says with EINVAL. Other
// failures pass through.
template <typename Step>
bool is_accepted(Step step) try {
  step();
  return true;
} catch (const std::system_error& error) {
  if (!means_unsupported(error.code().value()) && error.code().value() != EINVAL) throw;
  return false;
}

bool try_srq(const Device& device) {
  const Owned<ibv_pd> pd = device.alloc_pd();
  return is_accepted([&] { device.create_hidden_srq(pd.get(), 1).reset(); });
}

bool try_qp_ex(const Device& device) {
  const TrialBench bench(device);
  ibv_qp_init_attr_ex attr{};
  attr.qp_context = Device::hidden_mark();
  attr.send_cq = attr.recv_cq = bench.cq.get();
  attr.cap = {1, 1, 1, 1, 0};
  attr.qp_type = IBV_QPT_RC;
  attr.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
  attr.pd = bench.pd.get();
  attr.send_ops_flags = IBV_QP_EX_WITH_SEND;
  Owned<ibv_qp> qp;
  return is_accepted([&] { qp = device.create_qp(attr); }) && ibv_qp_to_qp_ex(qp.get()) != nullptr;
}

bool try_inline_data(const Device& device) {
  const TrialBench bench(device);
  uint32_t granted = 0;
  if (is_accepted([&] { granted = bench.create_qp(kShortInlineBytes); })) return granted != 0;
  // The refusal says nothing about inline data if it comes without any too.
  (void)bench.create_qp(0);
  return false;
}

bool try_loopback(const Device& device) {
  const TrialBench bench(device);
  const Loopback loopback(device, bench.pd.get(), bench.cq.get(), bench.cq.get());
  check(post_empty_receive(device, loopback.receiver(), 0));
  check(post_empty_send(device, loopback.sender()));
  if (bench.await(kLoopbackTimeout)) return true;
  ibv_port_attr port{};
  if (ibv_query_port(device.context(), 1, &port) != 0 || port.state != IBV_PORT_ACTIVE) {
    fail(ENETDOWN);
  }
  return false;
}

bool try_write_with_immediate(const Device& device) {
  const TrialBench bench(device);
  const Loopback loopback(device, bench.pd.get(), bench.cq.get(), bench.cq.get());
  ibv_qp_attr attr{};
  attr.qp_state = IBV_QPS_RTS;
  attr.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
  check(device.modify(loopback.receiver(), attr, IBV_QP_STATE | IBV_QP_ACCESS_FLAGS));
  check(post_empty_receive(device, loopback.receiver(), 0));
  ibv_send_wr write{};
  write.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
  ibv_send_wr* bad = nullptr;
  check(device.ops.post_send(loopback.sender(), &write, &bad));
  const std::optional<ibv_wc> wc = bench.await(kLoopbackTimeout);
  return wc && wc->opcode == IBV_WC_RECV_RDMA_WITH_IMM;
}

bool try_modify_as_a_query(const Device& device) {
  const TrialBench bench(device);
  const Loopback loopback(device, bench.pd.get(), bench.cq.get(), bench.cq.get());
  ibv_qp* qp = loopback.receiver();
  return device.move_to(qp, IBV_QPS_RTS) == 0 && device.move_to(qp, IBV_QPS_ERR) == 0 &&
         device.move_to(qp, IBV_QPS_RTS) == EINVAL;
}

}  // namespace

template <typename Trial>
std::optional<bool> Capabilities::answer(std::optional<bool>& known, Trial trial) {
  const NoCancel no_cancel;
  const Guard guard(lock_);
  if (known) return known;
  const Device::Probing probing;
  const int saved_errno = errno;
  try {
    known = trial(device_);
  } catch (const std::exception&) {
    // The answer stays open.
  }
  errno = saved_errno;
  return known;
}

bool Capabilities::reports_rc() const {
  const ibv_transport_type transport = device_.context()->device->transport_type;
  return (transport == IBV_TRANSPORT_IB || transport == IBV_TRANSPORT_IWARP) &&
         device_.limits().max_qp > 0 && device_.limits().max_qp_rd_atom > 0;
}

bool Capabilities::reports_srq() const {
  const ibv_device_attr& limits = device_.limits();
  return limits.max_srq > 0 && limits.max_srq_wr > 0 && limits.max_srq_sge > 0;
}

bool Capabilities::is_known_to_lack_qp_ex() {
  const Guard guard(lock_);
  return !qp_ex_.value_or(true);
}

bool Capabilities::is_known_to_lack_inline_data(ibv_pd* pd, ibv_cq* cq) {
  const auto refuses_the_impossible = [&](const Device& device) {
    ibv_qp_cap cap{1, 1, 1, 1, kImpossibleInlineBytes};
    return !is_accepted([&] { device.create_hidden_qp(pd, cq, cq, cap).reset(); }) ||
           cap.max_inline_data < kImpossibleInlineBytes;
  };
  if (!answer(reads_inline_size_, refuses_the_impossible).value_or(true)) return true;
  const Guard guard(lock_);
  return !inline_data_.value_or(true);
}

bool Capabilities::has_srq() { return reports_srq() && answer(srq_, try_srq).value_or(true); }

bool Capabilities::has_qp_ex() { return answer(qp_ex_, try_qp_ex).value_or(true); }

bool Capabilities::has_inline_data() {
  return answer(inline_data_, try_inline_data).value_or(true);
}

bool Capabilities::loops_back() {
  // On iWARP, making the connection is the trial.
  return device_.is_iwarp() || answer(loops_back_, try_loopback).value_or(true);
}

bool Capabilities::labels_writes_with_immediate() {
  // Only Intel's provider has been seen to get this wrong, and only on RoCE.
  constexpr uint32_t kIntel = 0x8086;
  return device_.limits().vendor_id != kIntel || device_.is_iwarp() ||
         answer(labels_writes_, try_write_with_immediate).value_or(false);
}

bool Capabilities::modify_reveals_errors() {
  return !device_.is_iwarp() &&
         answer(modify_reveals_errors_, try_modify_as_a_query).value_or(false);
}

}  // namespace verbshim
