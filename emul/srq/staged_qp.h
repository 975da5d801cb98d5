#pragma once

#include "emul/srq/receive_queue.h"

namespace verbshim {

// Owns a real queue pair whose receives come from a receive queue, and its Member. That queue's
// lock guards the Member; only the constructor and close() change `qp_`.
class StagedQp : NonCopyable {
 public:
  // `attr` is the program's, and gets the send capabilities that the device granted. `proxy` is
  // what the device's events will name; `announces` is whether it gets LAST_WQE_REACHED.
  StagedQp(ReceiveQueue& queue, CompletionQueue& recv_cq, ibv_qp_init_attr_ex& attr, ibv_qp& proxy,
           bool announces);
  ~StagedQp();

  [[nodiscard]] ibv_qp* get() const { return qp_.get(); }

  void modify(const ibv_qp_attr& attr, int mask);
  void limit_depth(uint32_t ceiling);
  void set_rnr_behaviour(RnrBehaviour rnr) { receiver_.set_rnr_behaviour(member_, rnr); }
  void note_fatal() {
    const Guard guard(receiver_.polling().lock);
    receiver_.monitor().suspect(member_);
  }
  void close();

 private:
  template <typename Step>
  void while_paused(Step step);

  BounceReceiver& receiver_;
  const Device& device_;
  ibv_qp& proxy_;
  CqUse receives_;
  Member member_;
  Owned<ibv_qp> qp_;
  std::atomic<bool> opened_{false};  // Whether it has left RESET.
  std::atomic<uint32_t> ceiling_{UINT32_MAX};
};

}  // namespace verbshim
