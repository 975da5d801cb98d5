#include "emul/work_batch.h"

#include <algorithm>

namespace verbshim {

void WorkBatch::check_supported(const Device& device, const ibv_qp_init_attr_ex& attr) {
  uint64_t supported = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM |
                       IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_RDMA_WRITE |
                       IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
  if (device.limits().atomic_cap != IBV_ATOMIC_NONE) {
    supported |= IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
  }
  if ((attr.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0 &&
      (attr.send_ops_flags & ~supported) != 0) {
    fail(EOPNOTSUPP);
  }
}

WorkBatch::WorkBatch(QueuePair& qp, const ibv_qp_cap& cap)
    : qp_(qp),
      cap_(cap),
      works_(cap.max_send_wr + 1),
      sges_(works_.size() * cap.max_send_sge),
      inline_data_(works_.size() * cap.max_inline_data) {}

void WorkBatch::start() {
  lock_.lock();
  count_ = index_ = 0;
  error_ = 0;
}

int WorkBatch::complete() {
  const Guard guard(lock_, std::adopt_lock);
  return error_ != 0 ? error_ : qp_.post_all(std::span(works_).first(count_));
}

ibv_send_wr& WorkBatch::begin(ibv_wr_opcode opcode, uint64_t wr_id, unsigned flags) {
  index_ = count_;
  if (count_ == cap_.max_send_wr) {
    error_ = ENOMEM;
  } else {
    ++count_;
  }
  ibv_send_wr& wr = (current() = {}).wr;
  wr.wr_id = wr_id;
  wr.opcode = opcode;
  wr.send_flags = flags & ~IBV_SEND_INLINE;
  wr.sg_list = &sges_[index_ * cap_.max_send_sge];
  return wr;
}

void WorkBatch::set_sges(std::span<const ibv_sge> sges) {
  if (sges.size() > cap_.max_send_sge || count_ == 0) {
    error_ = EINVAL;
    return;
  }
  std::ranges::copy(sges, current().wr.sg_list);
  current().wr.num_sge = static_cast<int>(sges.size());
}

// The program may reuse the buffers as soon as this returns.
void WorkBatch::set_inline(std::span<const ibv_data_buf> buffers) {
  std::byte* start = inline_data_.data() + index_ * cap_.max_inline_data;
  uint32_t length = 0;
  for (const ibv_data_buf& buffer : buffers) {
    if (buffer.length > cap_.max_inline_data - length) {
      error_ = EINVAL;
      return;
    }
    std::copy_n(static_cast<const std::byte*>(buffer.addr), buffer.length, start + length);
    length += static_cast<uint32_t>(buffer.length);
  }
  const ibv_sge sge{reinterpret_cast<uintptr_t>(start), length, 0};
  set_sges({&sge, 1});
  current().wr.send_flags |= IBV_SEND_INLINE;
}

}  // namespace verbshim
