#pragma once

#include "emul/srq/rnr_override.h"
#include "emul/srq/shared_queue.h"
#include "emul/srq/staged_qp.h"

namespace verbshim {

// An RC, UC or UD queue pair on an emulated SRQ. It owns a StagedQp, and has no lock of its own.
// Its sends go straight to the device.
class MemberQp final : public QueuePair {
 public:
  MemberQp(SharedQueue& srq, CompletionQueue& send_cq, CompletionQueue& recv_cq,
           ibv_qp_init_attr_ex& attr);

  // Whether rdma_cm must tell its peer to retry without end.
  [[nodiscard]] bool overrides_rnr() const { return rnr_.has_value(); }

  void modify(ibv_qp_attr& attr, int mask) override;
  void query(ibv_qp_attr& attr, int mask, ibv_qp_init_attr& init) override;
  void close() override;
  ibv_qp* real() override { return staged_.get(); }
  void note_fatal() override { staged_.note_fatal(); }

 private:
  CqUse sends_;  // A failed send is how a member with nothing staged is seen to fail.
  StagedQp staged_;
  std::optional<RnrOverride> rnr_;
};

}  // namespace verbshim
