#pragma once

#include "emul/pool/pooled_send_qp.h"
#include "emul/xrc/window_queue.h"

namespace verbshim {

// An XRC send queue pair. It has a flow to each SRQ that it names, and uses one at a time, so that
// requests keep RC's order from process to process. The pool's lock guards its state.
class XrcSenderQp final : public PooledSendQp<XrcSenderQp> {
 public:
  XrcSenderQp(std::shared_ptr<Pool> pool, CompletionQueue& send_cq, ibv_qp_init_attr_ex& attr);
  ~XrcSenderQp() override;

  void modify(ibv_qp_attr& attr, int mask) override;

 private:
  friend PooledSendQp;
  int add(const ibv_send_wr& wr);
  int add_all(std::span<const Work> batch);
  void end_post();
  [[nodiscard]] Clock::duration timeout_for(wire::Status status, uint32_t rnr_timer) const override;
  void retired(ibv_wc_status error) override;
  void enter_error();
  int add_local(const ibv_send_wr& wr);
  void open_windows();
  bool start_next();
  void reset_sender();

  Path path_;
  SendWqe* held_ = nullptr;               // The first WQE that no flow has yet, if there is one.
  std::unique_ptr<WindowQueue> windows_;  // Made at first need.
};

}  // namespace verbshim
