#include "emul/transport/send_queue.h"

namespace verbshim {
namespace {

constexpr uint32_t kMaxSge = 32;
constexpr uint32_t kAtomicBytes = 8;

ibv_qp_cap& granted(const Device& device, ibv_qp_cap& cap) {
  const ibv_device_attr& limits = device.limits();
  if (cap.max_send_wr > static_cast<uint32_t>(limits.max_qp_wr) ||
      cap.max_send_sge > std::min<uint32_t>(limits.max_sge, kMaxSge) ||
      cap.max_inline_data > SendQueue::kMaxInline) {
    fail(EINVAL);
  }
  cap.max_send_sge = std::max(cap.max_send_sge, 1U);
  return cap;
}

uint64_t length_of(const ibv_send_wr& wr) {
  uint64_t length = 0;
  for (const ibv_sge& sge : std::span(wr.sg_list, wr.num_sge)) length += sge.length;
  return length;
}

bool is_atomic(ibv_wr_opcode opcode) {
  return opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

ibv_wc_opcode completion_opcode(ibv_wr_opcode opcode) {
  switch (opcode) {
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM:
      return IBV_WC_RDMA_WRITE;
    case IBV_WR_RDMA_READ:
      return IBV_WC_RDMA_READ;
    case IBV_WR_ATOMIC_CMP_AND_SWP:
      return IBV_WC_COMP_SWAP;
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
      return IBV_WC_FETCH_ADD;
    case IBV_WR_LOCAL_INV:
      return IBV_WC_LOCAL_INV;
    case IBV_WR_BIND_MW:
      return IBV_WC_BIND_MW;
    default:
      return IBV_WC_SEND;
  }
}

}  // namespace

ibv_send_wr SendWqe::to_wr(ibv_wr_opcode device_opcode) const {
  ibv_send_wr wr{};
  wr.sg_list = sges;
  wr.num_sge = sge_count;
  wr.opcode = device_opcode;
  wr.send_flags = IBV_SEND_SIGNALED;
  return wr;
}

bool SendWqe::refers_to(uint32_t lkey) const {
  const std::span own(sges, sge_count);
  return !is_inline && std::ranges::find(own, lkey, &ibv_sge::lkey) != own.end();
}

void CompletionOrder::flush() const {
  for (SendWqe* wqe = oldest; wqe != nullptr; wqe = wqe->later) {
    if (!std::exchange(wqe->done, true)) wqe->status = IBV_WC_WR_FLUSH_ERR;
  }
}

SendQueue::SendQueue(const DeviceContext& ctx, ibv_pd* pd, CompletionQueue& cq, ibv_qp_cap& cap,
                     bool signal_all)
    : ctx_(ctx),
      pd_(pd),
      pd_handle_(pd->handle),
      cq_(cq),
      capacity_(granted(ctx.device, cap).max_send_wr),
      max_sge_(cap.max_send_sge),
      max_read_sge_(ctx.device.limits().max_sge_rd > 0 ? ctx.device.limits().max_sge_rd : max_sge_),
      max_inline_(cap.max_inline_data),
      has_atomics_(ctx.device.limits().atomic_cap != IBV_ATOMIC_NONE),
      always_flags_(signal_all ? IBV_SEND_SIGNALED : 0),
      wqes_(capacity_),
      sges_(wqes_.size() * max_sge_),
      inline_data_(wqes_.size() * max_inline_) {
  for (size_t i = wqes_.size(); i-- != 0;) {
    wqes_[i].sges = &sges_[i * max_sge_];
    wqes_[i].inline_data = inline_data_.data() + i * max_inline_;
    wqes_[i].later = std::exchange(free_, &wqes_[i]);
  }
}

int SendQueue::check(std::span<const Work> batch) const {
  if (batch.size() > room()) return ENOMEM;
  for (const Work& work : batch) {
    if (const int error = check(work.wr)) return error;
  }
  return 0;
}

int SendQueue::check(const ibv_send_wr& wr) const {
  const auto has = [this](uint64_t op) { return (send_ops_ & op) != 0; };
  // Programs leave the SGEs of these two unset.
  if (wr.opcode == IBV_WR_LOCAL_INV) return has(IBV_QP_EX_WITH_LOCAL_INV) ? 0 : EINVAL;
  if (wr.opcode == IBV_WR_BIND_MW) {
    return has(IBV_QP_EX_WITH_BIND_MW) && wr.bind_mw.mw != nullptr ? 0 : EINVAL;
  }
  if (static_cast<uint32_t>(wr.num_sge) > max_sge_) return EINVAL;
  const bool is_inline = (wr.send_flags & IBV_SEND_INLINE) != 0;
  switch (wr.opcode) {
    case IBV_WR_SEND_WITH_INV:
      if (!has(IBV_QP_EX_WITH_SEND_WITH_INV)) return EINVAL;
      [[fallthrough]];
    case IBV_WR_SEND:
    case IBV_WR_SEND_WITH_IMM:
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM:
      return is_inline && length_of(wr) > max_inline_ ? EINVAL : 0;
    case IBV_WR_RDMA_READ:
      return is_inline || static_cast<uint32_t>(wr.num_sge) > max_read_sge_ ? EINVAL : 0;
    default:
      return is_atomic(wr.opcode) && has_atomics_ && !is_inline && length_of(wr) >= kAtomicBytes
                 ? 0
                 : EINVAL;
  }
}

void SendQueue::add_slow(SendWqe& wqe, const ibv_send_wr& wr) const {
  if (is_local(wr.opcode)) {
    wqe.traits = SendWqe::kLocal;
    wqe.record.length = wqe.sge_count = 0;
    wqe.is_fast = false;
    return;
  }
  const uint64_t length = length_of(wr);
  const auto set = [](uint8_t& bits, bool on, uint8_t bit) { bits |= on ? bit : 0; };
  wqe.record.length = static_cast<uint32_t>(length);
  wqe.record.immediate = wr.imm_data;
  const bool writes_immediate = wr.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  const bool immediate = wr.opcode == IBV_WR_SEND_WITH_IMM || writes_immediate;
  if (!immediate) wqe.record.immediate = 0;
  set(wqe.record.flags, immediate, wire::Message::kImmediate);
  set(wqe.record.flags, writes_immediate, wire::Message::kWritten);
  set(wqe.record.flags, (wr.send_flags & IBV_SEND_SOLICITED) != 0, wire::Message::kSolicited);
  set(wqe.traits, (wr.send_flags & IBV_SEND_FENCE) != 0, SendWqe::kFenced);

  wqe.sge_count = 0;
  wqe.is_inline = (wr.send_flags & IBV_SEND_INLINE) != 0 && length != 0;
  std::byte* next_inline = wqe.inline_data;
  for (const ibv_sge& sge : std::span(wr.sg_list, wr.num_sge)) {
    // Some devices read a length of zero as 2 GiB.
    if (sge.length == 0) continue;
    if (wqe.is_inline) {
      next_inline =
          std::copy_n(reinterpret_cast<const std::byte*>(sge.addr), sge.length, next_inline);
    } else {
      wqe.sges[wqe.sge_count++] = sge;
    }
  }
  if (wqe.is_inline) {
    wqe.sges[wqe.sge_count++] = {reinterpret_cast<uintptr_t>(wqe.inline_data), wqe.record.length,
                                 0};
  }

  if (length > wire::kMaxMessage) {
    wqe.fail(IBV_WC_LOC_LEN_ERR);
  } else if (is_atomic(wr.opcode)) {
    wqe.traits |= SendWqe::kRdma;
    wqe.record.length = kAtomicBytes;
    wqe.sges[0].length = std::min(wqe.sges[0].length, kAtomicBytes);
    wqe.sge_count = 1;
    wqe.remote_address = wr.wr.atomic.remote_addr;
    wqe.rkey = wr.wr.atomic.rkey;
    wqe.compare_add = wr.wr.atomic.compare_add;
    wqe.swap = wr.wr.atomic.swap;
  } else if (completion_opcode(wr.opcode) != IBV_WC_SEND) {
    wqe.traits |= SendWqe::kRdma;
    wqe.remote_address = wr.wr.rdma.remote_addr;
    wqe.rkey = wr.wr.rdma.rkey;
  } else if (wr.opcode == IBV_WR_SEND_WITH_INV) {
    // Only the peer's device can invalidate, so this goes by rendezvous. With the fence, a failure
    // of the payload is known to be this WQE's.
    wqe.traits |= SendWqe::kLarge | SendWqe::kFenced;
    wqe.rkey = wr.invalidate_rkey;
  } else if (length > wire::kMaxEager ||
             (!wqe.is_inline && ctx_.regions.unreachable(wqe.sges, wqe.sge_count))) {
    wqe.traits |= SendWqe::kLarge;
  }
  wqe.is_fast = wqe.traits == 0 && wqe.sge_count == 1;
}

ibv_wc_status SendQueue::retire(CompletionOrder& order, uint32_t qp_num, PollOutput& output,
                                bool stops_on_error) {
  ibv_wc_status first_error = IBV_WC_SUCCESS;
  for (; order.oldest != nullptr && order.oldest->done; free_oldest(order)) {
    const SendWqe& wqe = *order.oldest;
    if (wqe.status != IBV_WC_SUCCESS) [[unlikely]] {
      cq_.emit(output, failed_completion(wqe.wr_id, wqe.status, qp_num), Solicited::yes);
      if (first_error != IBV_WC_SUCCESS) continue;
      first_error = wqe.status;
      // As on RC, whatever follows is flushed, however far it got.
      for (SendWqe* later = wqe.later; stops_on_error && later != nullptr; later = later->later) {
        if (later->done) later->status = IBV_WC_WR_FLUSH_ERR;
      }
    } else if (wqe.signalled) {
      const auto opcode = wqe.opcode == IBV_WR_SEND ? IBV_WC_SEND : completion_opcode(wqe.opcode);
      cq_.emit(output, completion_of(wqe, opcode, qp_num), Solicited::no);
    }
  }
  if (order.oldest == nullptr) order.end = &order.oldest;
  return first_error;
}

void SendQueue::discard(CompletionOrder& order) {
  while (order.oldest != nullptr) free_oldest(order);
  order.end = &order.oldest;
  List<CompletionOrder, HasCompletions>::remove(order);
}

ibv_wc_status SendQueue::prepare_for_device(SendWqe& wqe) try {
  if (wqe.record.length == 0) wqe.sge_count = 0;
  if (wqe.is_inline) {
    if (!inline_region_) {
      inline_region_ = ctx_.device.register_memory(pd_, inline_data_.data(), inline_data_.size());
    }
    wqe.sges[0].lkey = inline_region_->lkey;
    return IBV_WC_SUCCESS;
  }
  const bool writes =
      (wqe.traits & SendWqe::kRdma) != 0 && wqe.remote_access() != IBV_ACCESS_REMOTE_WRITE;
  for (const ibv_sge& sge : std::span(wqe.sges, wqe.sge_count)) {
    if (!ctx_.regions.admits(sge, sge.length, pd_handle_, writes)) return IBV_WC_LOC_PROT_ERR;
  }
  return IBV_WC_SUCCESS;
} catch (const std::exception&) {
  return IBV_WC_LOC_QP_OP_ERR;
}

bool SendQueue::copy_payload(const SendWqe& wqe, std::byte* to) const {
  for (const ibv_sge& sge : std::span(wqe.sges, wqe.sge_count)) {
    const std::byte* from =
        wqe.is_inline ? wqe.inline_data : ctx_.regions.locate(sge, sge.length, pd_handle_, false);
    if (from == nullptr) return false;
    to = std::copy_n(from, sge.length, to);
  }
  return true;
}

}  // namespace verbshim
