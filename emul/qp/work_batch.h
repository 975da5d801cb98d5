#pragma once

#include <infiniband/verbs.h>

#include <memory>
#include <span>
#include <vector>

#include "common/batch_lock.h"

namespace verbshim {

// A request built through ibv_qp_ex, where RDMA can have a datagram's address too.
struct Work {
  ibv_send_wr wr;
  ibv_ah* ah;
  uint32_t qp_num;
  uint32_t qkey;
  bool is_placeholder;  // It is written to and never posted.
};

// Collects the requests between ibv_wr_start() and ibv_wr_complete().
class WorkBatch {
 public:
  using PostSend = int (*)(ibv_qp*, ibv_send_wr*, ibv_send_wr**);

  // Comes before any other call. post() will give its chain to `post_send`, with `qp`.
  void reserve(const ibv_qp_cap& cap, PostSend post_send, ibv_qp* qp);

  void start() { lock_.lock(); }

  ibv_send_wr& begin(ibv_wr_opcode opcode, uint64_t wr_id, unsigned flags) {
    ibv_send_wr& wr = *current_->wr.next;
    current_ = reinterpret_cast<Work*>(&wr);
    wr.wr_id = wr_id;
    wr.num_sge = 0;
    wr.opcode = opcode;
    wr.send_flags = flags & ~IBV_SEND_INLINE;
    return wr;
  }
  Work& current() { return *current_; }
  void set_sge(const ibv_sge& sge) {
    ibv_send_wr& wr = current_->wr;
    *wr.sg_list = sge;
    wr.num_sge = 1;
  }
  void set_sges(std::span<const ibv_sge> sges);
  void set_inline(std::span<const ibv_data_buf> buffers);

  // Each of these ends the batch.

  void abort() { finish(0); }
  int post() {
    Work* const last = current_;
    if (last->is_placeholder) [[unlikely]] {
      return finish_without_posting();
    }
    last->wr.next = nullptr;
    const int result = post_send_(qp_, first_, &refused_);
    // Loading it again is cheaper than saving a register.
    current_->wr.next = &current_[1].wr;
    current_ = &head_;
    return lock_.unlock_returning(result);
  }
  // For an emulated send queue. `take` gets the requests, and returns an errno.
  template <typename Take>
  int hand_to(Take take) {
    if (current_->is_placeholder) return finish_without_posting();
    const std::span<Work> batch(works_.data(), current_ + 1);
    const int result = take(batch);
    // A later request that names no peer must not reach this one's.
    for (Work& work : batch) work.ah = nullptr;
    return finish(result);
  }

 private:
  void reject();
  [[gnu::cold]] int finish_without_posting();
  int finish(int result);

  ibv_qp_cap cap_{};
  PostSend post_send_ = nullptr;
  ibv_qp* qp_ = nullptr;
  ibv_send_wr* first_ = nullptr;

  BatchLock lock_;  // Held from start() on, before the pool's. Guards what follows.
  // The requests are chained in advance, from `head_` to one more than the send queue holds. That
  // last one leads to itself, and takes whatever follows an error.
  Work* current_ = nullptr;
  Work head_{};
  ibv_send_wr* refused_ = nullptr;
  std::vector<Work> works_;
  std::vector<ibv_sge> sges_;
  std::vector<std::byte> inline_data_;
  bool rejected_ = false;
};

}  // namespace verbshim
