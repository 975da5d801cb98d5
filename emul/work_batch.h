#pragma once

#include <span>
#include <vector>

#include "emul/queue_pair.h"

namespace verbshim {

// Collects the requests between ibv_wr_start() and ibv_wr_complete() for an emulated send queue.
class WorkBatch {
 public:
  // Throws EOPNOTSUPP if the program asks for an operation that the pool cannot carry.
  static void check_supported(const Device& device, const ibv_qp_init_attr_ex& attr);

  WorkBatch(QueuePair& qp, const ibv_qp_cap& cap);

  void start();
  int complete();
  void abort() { lock_.unlock(); }

  ibv_send_wr& begin(ibv_wr_opcode opcode, uint64_t wr_id, unsigned flags);
  Work& current() { return works_[index_]; }
  void set_sges(std::span<const ibv_sge> sges);
  void set_inline(std::span<const ibv_data_buf> buffers);

 private:
  QueuePair& qp_;
  const ibv_qp_cap cap_;

  Lock lock_;  // Held from start() on, before the pool's. Guards what follows.
  // Each has one more place than the send queue, which takes what does not fit.
  std::vector<Work> works_;
  std::vector<ibv_sge> sges_;
  std::vector<std::byte> inline_data_;
  size_t count_ = 0;
  size_t index_ = 0;
  int error_ = 0;
};

}  // namespace verbshim
