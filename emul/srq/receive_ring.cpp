#include "emul/srq/receive_ring.h"

#include <algorithm>

namespace verbshim {

ReceiveRing::ReceiveRing(uint32_t capacity, uint32_t max_sge)
    : room_(capacity),
      capacity_(capacity),
      max_sge_(max_sge),
      stride_((max_sge + 1) * sizeof(Receive)),
      cells_(size_t{std::max(capacity, 1U)} * (max_sge + 1)),
      begin_(cells_.data()),
      end_(begin_ + cells_.size()),
      head_(begin_),
      tail_(begin_) {}

const Receive& ReceiveRing::prepare_list(const ibv_recv_wr& wr) {
  Receive& entry = *tail_;
  entry.wr_id = wr.wr_id;
  entry.sge_count = wr.num_sge;
  uint64_t length = 0;
  for (int i = 0; i < wr.num_sge; ++i) {
    entry.sges()[i] = wr.sg_list[i];
    length += wr.sg_list[i].length;
  }
  entry.length = static_cast<uint32_t>(std::min<uint64_t>(length, UINT32_MAX));
  return entry;
}

void ReceiveRing::pop_back() {
  tail_ = before(tail_);
  --size_;
}

void ReceiveRing::resize(uint32_t capacity) {
  ReceiveRing resized(capacity, max_sge_);
  resized.room_ -= loaned();
  for (; !empty(); pop_front()) {
    std::copy_n(head_, max_sge_ + 1, resized.tail_);
    resized.commit();
  }
  *this = std::move(resized);
}

void ReceiveRing::lend(Loan& loan) {
  loan.receive = *head_;
  std::copy_n(head_->sges(), head_->sge_count, loan.sges.begin());
  pop_front();
  --room_;
}

void ReceiveRing::give_back(const Loan& loan) {
  head_ = before(head_);
  *head_ = loan.receive;
  std::copy_n(loan.sges.begin(), loan.receive.sge_count, head_->sges());
  ++size_;
  ++room_;
}

ibv_wc_status scatter_list(const Regions& regions, uint32_t pd, const Receive& receive,
                           uint32_t offset, std::span<const std::byte> data) {
  if (offset + data.size() > receive.length) return IBV_WC_LOC_LEN_ERR;
  for (const ibv_sge* sge = receive.sges(); !data.empty(); ++sge) {
    if (offset >= sge->length) {
      offset -= sge->length;
      continue;
    }
    const auto bytes = static_cast<uint32_t>(std::min<size_t>(sge->length - offset, data.size()));
    std::byte* to = regions.locate<true>(*sge, offset + bytes, pd);
    if (to == nullptr) return IBV_WC_LOC_PROT_ERR;
    memcpy(to + offset, data.data(), bytes);
    data = data.subspan(bytes);
    offset = 0;
  }
  return IBV_WC_SUCCESS;
}

}  // namespace verbshim
