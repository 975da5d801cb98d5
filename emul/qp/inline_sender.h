#pragma once

#include "common/lock.h"
#include "emul/device/device.h"

namespace verbshim {

// Gives a real queue pair inline data, by sending from a registered copy that is made at the call.
class InlineSender {
 public:
  static constexpr uint32_t kMaxBytes = 1024;

  // `cap` is what the program has been granted.
  InlineSender(const Device& device, ibv_qp* qp, const ibv_qp_cap& cap);

  [[nodiscard]] ibv_qp* qp() const { return qp_; }
  [[nodiscard]] uint32_t max_bytes() const { return max_bytes_; }
  // As ibv_post_send().
  int post(ibv_send_wr* wr, ibv_send_wr** bad_wr);

 private:
  int post_one(const ibv_send_wr& wr);

  const Device& device_;
  ibv_qp* const qp_;
  const uint32_t max_bytes_;
  // There are more slots than the send queue has WQEs, so the next one is free without a look at
  // the completions.
  const size_t slot_count_;
  const PinnedBuffer slots_;

  Lock lock_;  // A leaf. Guards the slots' contents and what follows.
  size_t next_slot_ = 0;
};

}  // namespace verbshim
