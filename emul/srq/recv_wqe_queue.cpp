#include "emul/srq/recv_wqe_queue.h"

#include <algorithm>

namespace verbshim {
namespace {

void copy_receive(const Receive& from, Receive& to) {
  to = from;
  std::copy_n(from.sges(), std::max(from.sge_count, 1U), to.sges());
}

}  // namespace

RecvWqeQueue::RecvWqeQueue(uint32_t capacity, uint32_t max_sge, AsyncEvents& events, ibv_srq* srq)
    : room_(capacity), capacity_(capacity), max_sge_(max_sge), events_(&events), srq_(srq) {
  const size_t stride = sizeof(Cell) + max_sge * sizeof(ibv_sge);
  const size_t count = std::max(capacity, 1U);
  storage_.resize(count * stride);
  const auto cell = [&](size_t i) {
    return reinterpret_cast<Cell*>(&storage_[i % count * stride]);
  };
  for (size_t i = 0; i < count; ++i) new (cell(i)) Cell{cell(i + count - 1), cell(i + 1), {}};
  head_ = tail_ = cell(0);
}

const Receive& RecvWqeQueue::prepare(const ibv_recv_wr& wr) {
  Receive& entry = tail_->receive;
  entry.wr_id = wr.wr_id;
  entry.sge_count = wr.num_sge;
  entry.sges()[0] = {};
  uint64_t length = 0;
  for (int i = 0; i < wr.num_sge; ++i) {
    entry.sges()[i] = wr.sg_list[i];
    length += wr.sg_list[i].length;
  }
  entry.length = static_cast<uint32_t>(std::min<uint64_t>(length, UINT32_MAX));
  return entry;
}

void RecvWqeQueue::check_limit() {
  if (outstanding() >= limit_) return;
  limit_ = 0;
  events_->raise(IBV_EVENT_SRQ_LIMIT_REACHED, srq_);
}

uint32_t RecvWqeQueue::longest(uint32_t enough) const {
  uint32_t length = 0;
  const Cell* cell = head_;
  for (uint32_t left = size_; left != 0 && length <= enough; --left, cell = cell->next) {
    length = std::max(length, cell->receive.length);
  }
  return length;
}

void RecvWqeQueue::resize(uint32_t capacity) {
  RecvWqeQueue resized(capacity, max_sge_, *events_, srq_);
  resized.limit_ = limit_;
  resized.room_ -= loaned();
  for (; !empty(); pop_front()) {
    copy_receive(front(), resized.tail_->receive);
    resized.commit();
  }
  if (is_reserved()) resized.reserve();
  while (resized.preposted_ != preposted_) resized.note_preposted();
  *this = std::move(resized);
}

void RecvWqeQueue::lend(Loan& loan) {
  copy_receive(front(), loan.receive);
  pop_front();
  --room_;
}

void RecvWqeQueue::settle() {
  ++room_;
  check_limit();
}

void RecvWqeQueue::give_back(const Loan& loan) {
  head_ = head_->previous;
  copy_receive(loan.receive, head_->receive);
  ++size_;
  ++room_;
}

ibv_wc_status scatter(const Regions& regions, uint32_t pd, const Receive& receive, uint32_t offset,
                      std::span<const std::byte> data) {
  if (offset + data.size() > receive.length) return IBV_WC_LOC_LEN_ERR;
  for (const ibv_sge* sge = receive.sges(); !data.empty(); ++sge) {
    if (offset >= sge->length) {
      offset -= sge->length;
      continue;
    }
    const auto bytes = static_cast<uint32_t>(std::min<size_t>(sge->length - offset, data.size()));
    std::byte* to = regions.locate(*sge, offset + bytes, pd, true);
    if (to == nullptr) return IBV_WC_LOC_PROT_ERR;
    memcpy(to + offset, data.data(), bytes);
    data = data.subspan(bytes);
    offset = 0;
  }
  return IBV_WC_SUCCESS;
}

}  // namespace verbshim
