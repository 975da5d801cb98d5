#include "emul/qp/inline_sender.h"

#include <algorithm>
#include <bit>
#include <span>

namespace verbshim {
namespace {

// The flag means nothing for a request that carries no data.
bool has_inline_data(const ibv_send_wr& wr) {
  return (wr.send_flags & IBV_SEND_INLINE) != 0 &&
         (wr.opcode == IBV_WR_SEND || wr.opcode == IBV_WR_SEND_WITH_IMM ||
          wr.opcode == IBV_WR_SEND_WITH_INV || wr.opcode == IBV_WR_RDMA_WRITE ||
          wr.opcode == IBV_WR_RDMA_WRITE_WITH_IMM);
}

}  // namespace

// mana rounds its send queue up to a power of two, and does not say so.
InlineSender::InlineSender(const Device& device, ibv_qp* qp, const ibv_qp_cap& cap)
    : device_(device),
      qp_(qp),
      max_bytes_(cap.max_inline_data),
      slot_count_(std::bit_ceil(size_t{cap.max_send_wr}) + 1),
      slots_(device, qp->pd, slot_count_ * max_bytes_) {}

int InlineSender::post(ibv_send_wr* wr, ibv_send_wr** bad_wr) {
  const ibv_send_wr* first_inline = wr;
  while (first_inline != nullptr && !has_inline_data(*first_inline)) {
    first_inline = first_inline->next;
  }
  if (first_inline == nullptr) return device_.ops.post_send(qp_, wr, bad_wr);

  const Guard guard(lock_);
  for (; wr != nullptr; wr = wr->next) {
    if (const int error = post_one(*wr)) {
      *bad_wr = wr;
      return error;
    }
  }
  return 0;
}

int InlineSender::post_one(const ibv_send_wr& wr) {
  ibv_send_wr copy = wr;
  copy.next = nullptr;
  ibv_send_wr* refused = nullptr;
  if (!has_inline_data(wr)) return device_.ops.post_send(qp_, &copy, &refused);

  if (wr.num_sge < 0) return EINVAL;
  std::byte* slot = slots_.data() + next_slot_ * max_bytes_;
  ibv_sge sge{reinterpret_cast<uintptr_t>(slot), 0, slots_.lkey()};
  for (const ibv_sge& part : std::span(wr.sg_list, wr.num_sge)) {
    if (part.length > max_bytes_ - sge.length) return EINVAL;
    std::copy_n(reinterpret_cast<const std::byte*>(part.addr), part.length, slot + sge.length);
    sge.length += part.length;
  }
  copy.send_flags &= ~IBV_SEND_INLINE;
  copy.sg_list = &sge;
  copy.num_sge = sge.length != 0 ? 1 : 0;
  const int error = device_.ops.post_send(qp_, &copy, &refused);
  if (error == 0 && ++next_slot_ == slot_count_) next_slot_ = 0;
  return error;
}

}  // namespace verbshim
