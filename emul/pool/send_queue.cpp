#include "emul/pool/send_queue.h"

#include <algorithm>
#include <span>

namespace verbshim {
namespace {

constexpr uint32_t kMostSge = 32;
constexpr uint32_t kAtomicBytes = 8;

ibv_qp_cap& granted(const Device& device, ibv_qp_cap& cap) {
  const ibv_device_attr& limits = device.limits();
  if (cap.max_send_wr > static_cast<uint32_t>(limits.max_qp_wr) ||
      cap.max_send_sge > std::min<uint32_t>(limits.max_sge, kMostSge) ||
      cap.max_inline_data > SendQueue::kMostInline) {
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
    default:
      return IBV_WC_SEND;
  }
}

}  // namespace

SendQueue::SendQueue(const Device& device, CompletionQueue& cq, ibv_qp_cap& cap, bool signal_all)
    : cq_(cq),
      capacity_(granted(device, cap).max_send_wr),
      max_sge_(cap.max_send_sge),
      max_read_sge_(device.limits().max_sge_rd > 0 ? device.limits().max_sge_rd : max_sge_),
      max_inline_(cap.max_inline_data),
      has_atomics_(device.limits().atomic_cap != IBV_ATOMIC_NONE),
      always_flags_(signal_all ? IBV_SEND_SIGNALED : 0),
      // One more than the capacity, so that the tail never points at a live request.
      ring_(capacity_ + 1),
      sges_(ring_.size() * max_sge_),
      inline_data_(ring_.size() * max_inline_),
      begin_(ring_.data()),
      end_(begin_ + ring_.size()),
      head_(begin_),
      tail_(begin_) {
  for (size_t i = 0; i < ring_.size(); ++i) {
    ring_[i].sges = &sges_[i * max_sge_];
    ring_[i].inline_data = inline_data_.data() + i * max_inline_;
  }
}

int SendQueue::check(std::span<const Work> batch) const {
  if (batch.size() > room()) return ENOMEM;
  for (const Work& work : batch) {
    if (const int error = check(work.wr)) return error;
  }
  return 0;
}

int SendQueue::check_unusual(const ibv_send_wr& wr) const {
  const bool is_inline = (wr.send_flags & IBV_SEND_INLINE) != 0;
  switch (wr.opcode) {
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

void SendQueue::add_unusual(Request& request, const ibv_send_wr& wr, const Regions& regions) const {
  const uint64_t length = length_of(wr);
  const auto set = [](uint8_t& bits, bool on, uint8_t bit) { bits |= on ? bit : 0; };
  request.record.length = static_cast<uint32_t>(length);
  request.record.immediate = wr.imm_data;
  const bool writes_immediate = wr.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  const bool immediate = wr.opcode == IBV_WR_SEND_WITH_IMM || writes_immediate;
  if (!immediate) request.record.immediate = 0;
  set(request.record.flags, immediate, wire::Message::kImmediate);
  set(request.record.flags, writes_immediate, wire::Message::kWritten);
  set(request.record.flags, (wr.send_flags & IBV_SEND_SOLICITED) != 0, wire::Message::kSolicited);
  set(request.traits, (wr.send_flags & IBV_SEND_FENCE) != 0, Request::kFenced);

  request.sge_count = 0;
  request.is_inline = (wr.send_flags & IBV_SEND_INLINE) != 0 && length != 0;
  std::byte* next_inline = request.inline_data;
  for (const ibv_sge& sge : std::span(wr.sg_list, wr.num_sge)) {
    // Some devices read a length of zero as 2 GiB.
    if (sge.length == 0) continue;
    if (request.is_inline) {
      next_inline =
          std::copy_n(reinterpret_cast<const std::byte*>(sge.addr), sge.length, next_inline);
    } else {
      request.sges[request.sge_count++] = sge;
    }
  }
  if (request.is_inline) {
    request.sges[request.sge_count++] = {reinterpret_cast<uintptr_t>(request.inline_data),
                                         request.record.length, 0};
  }

  if (length > wire::kMostMessage) {
    request.traits |= Request::kFailed;
    request.status = IBV_WC_LOC_LEN_ERR;
  } else if (is_atomic(wr.opcode)) {
    request.traits |= Request::kOperation;
    request.record.length = kAtomicBytes;
    request.sges[0].length = std::min(request.sges[0].length, kAtomicBytes);
    request.sge_count = 1;
    request.remote_address = wr.wr.atomic.remote_addr;
    request.rkey = wr.wr.atomic.rkey;
    request.compare_add = wr.wr.atomic.compare_add;
    request.swap = wr.wr.atomic.swap;
  } else if (completion_opcode(wr.opcode) != IBV_WC_SEND) {
    request.traits |= Request::kOperation;
    request.remote_address = wr.wr.rdma.remote_addr;
    request.rkey = wr.wr.rdma.rkey;
  } else if (length > wire::kMostCopied ||
             (!request.is_inline && regions.unreachable(request.sges, request.sge_count))) {
    request.traits |= Request::kLarge;
  }
  request.is_ordinary = request.traits == 0 && request.sge_count == 1;
}

ibv_wc_status SendQueue::retire(uint32_t qp_num, Harvest& harvest, bool stops_on_error) {
  ibv_wc_status first_error = IBV_WC_SUCCESS;
  for (; size_ != 0 && head_->done; head_ = after(head_), --size_) {
    const Request& request = *head_;
    if (request.status != IBV_WC_SUCCESS) [[unlikely]] {
      cq_.emit(harvest, failed_completion(request.wr_id, request.status, qp_num), Solicited::yes);
      if (first_error != IBV_WC_SUCCESS) continue;
      first_error = request.status;
      // As on RC, whatever follows is flushed, however far it got.
      for (Request* later = after(head_); stops_on_error && later != tail_; later = after(later)) {
        if (later->done) later->status = IBV_WC_WR_FLUSH_ERR;
      }
    } else if (request.signalled) {
      ibv_wc wc{};
      wc.wr_id = request.wr_id;
      wc.opcode = request.opcode == IBV_WR_SEND ? IBV_WC_SEND : completion_opcode(request.opcode);
      wc.byte_len = request.record.length;
      wc.qp_num = qp_num;
      cq_.emit(harvest, wc, Solicited::no);
    }
  }
  return first_error;
}

void SendQueue::flush() {
  for (Request* request = head_; request != tail_; request = after(request)) {
    if (!std::exchange(request->done, true)) request->status = IBV_WC_WR_FLUSH_ERR;
  }
}

void SendQueue::clear() {
  head_ = tail_;
  size_ = 0;
}

bool SendQueue::refers_to(uint32_t lkey) const {
  for (Request* request = head_; request != tail_; request = after(request)) {
    if (request->done || request->is_inline) continue;
    const std::span sges(request->sges, request->sge_count);
    if (std::ranges::find(sges, lkey, &ibv_sge::lkey) != sges.end()) return true;
  }
  return false;
}

void SendQueue::expose_inline(Request& request, const Device& device, ibv_pd* pd) {
  if (!inline_region_) {
    inline_region_ = device.register_memory(pd, inline_data_.data(), inline_data_.size());
  }
  request.sges[0].lkey = inline_region_->lkey;
}

}  // namespace verbshim
