#include "emul/qp/work_batch.h"

#include <algorithm>

namespace verbshim {

void WorkBatch::reserve(const ibv_qp_cap& cap, PostSend post_send, ibv_qp* qp) {
  cap_ = cap;
  cap_.max_send_sge = std::max(cap.max_send_sge, 1U);
  post_send_ = post_send;
  qp_ = qp;
  works_.resize(size_t{cap.max_send_wr} + 1);
  sges_.resize(works_.size() * cap_.max_send_sge);
  inline_data_.resize(size_t{cap.max_send_wr} * cap.max_inline_data);
  for (size_t i = 0; i < works_.size(); ++i) {
    works_[i].wr.next = &works_[std::min(i + 1, works_.size() - 1)].wr;
    works_[i].wr.sg_list = &sges_[i * cap_.max_send_sge];
  }
  head_.is_placeholder = works_.back().is_placeholder = true;
  head_.wr.next = first_ = &works_.front().wr;
  head_.wr.sg_list = works_.back().wr.sg_list;
  current_ = &head_;
}

void WorkBatch::reject() {
  // A batch that has outgrown the send queue keeps that as its error.
  rejected_ = rejected_ || current_ != &works_.back();
  current_ = &works_.back();
}

int WorkBatch::finish_without_posting() {
  if (current_ == &head_) return finish(0);
  return finish(rejected_ ? EINVAL : ENOMEM);
}

int WorkBatch::finish(int result) {
  current_ = &head_;
  rejected_ = false;
  return lock_.unlock_returning(result);
}

void WorkBatch::set_sges(std::span<const ibv_sge> sges) {
  if (sges.size() > cap_.max_send_sge || current_->is_placeholder) return reject();
  std::ranges::copy(sges, current_->wr.sg_list);
  current_->wr.num_sge = static_cast<int>(sges.size());
}

// The program may reuse the buffers as soon as this returns.
void WorkBatch::set_inline(std::span<const ibv_data_buf> buffers) {
  if (current_->is_placeholder) return reject();
  std::byte* start = inline_data_.data() + (current_ - works_.data()) * cap_.max_inline_data;
  uint32_t length = 0;
  for (const ibv_data_buf& buffer : buffers) {
    if (buffer.length > cap_.max_inline_data - length) return reject();
    std::copy_n(static_cast<const std::byte*>(buffer.addr), buffer.length, start + length);
    length += static_cast<uint32_t>(buffer.length);
  }
  // Some devices read a length of zero as 2 GiB.
  if (length == 0) return;
  set_sge({reinterpret_cast<uintptr_t>(start), length, 0});
  current_->wr.send_flags |= IBV_SEND_INLINE;
}

}  // namespace verbshim
