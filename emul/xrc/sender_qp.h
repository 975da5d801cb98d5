#pragma once

#include "emul/pool/pool.h"
#include "emul/queue_pair.h"

namespace verbshim {

// An XRC send queue pair: a flow through the pool to each SRQ that it names, one flow at a time, so
// that requests keep RC's order from process to process. The pool's lock guards its state.
class XrcSenderQp final : public QueuePair, private Sender {
 public:
  XrcSenderQp(std::shared_ptr<Pool> pool, CompletionQueue& send_cq, ibv_qp_init_attr_ex& attr);
  ~XrcSenderQp() override;

  int post_send(ibv_send_wr* wr, ibv_send_wr** bad_wr) override;
  int post_all(std::span<const Work> batch) override;
  void modify(ibv_qp_attr& attr, int mask) override;
  void query(ibv_qp_attr& attr, int mask, ibv_qp_init_attr& init) override;

 private:
  [[nodiscard]] Clock::duration patience(wire::Verdict verdict, uint32_t rnr_timer) const override;
  void retired(ibv_wc_status error) override;
  [[nodiscard]] bool can_send() const {
    return attr_.qp_state == IBV_QPS_RTS || attr_.qp_state == IBV_QPS_ERR;
  }
  void add(const ibv_send_wr& wr);
  void release();
  void enter_error();

  const std::shared_ptr<Pool> pool_;
  CqUse sends_;
  const ibv_qp_cap cap_;
  const bool signal_all_;
  ibv_qp_attr attr_{};
  Destination destination_;
  Request* held_;  // The first request that no flow has yet.
};

}  // namespace verbshim
