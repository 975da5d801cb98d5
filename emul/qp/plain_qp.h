#pragma once

#include "emul/qp/queue_pair.h"

namespace verbshim {

// An ordinary queue pair behind a proxy. It needs one if its CQ, its ibv_wr_*() calls or its inline
// data are emulated.
class PlainQp final : public QueuePair {
 public:
  // `attr` gets the capabilities that the device granted.
  PlainQp(DeviceContext& ctx, ibv_qp_init_attr_ex& attr);
  ~PlainQp() override;

  int post_recv(ibv_recv_wr* wr, ibv_recv_wr** bad_wr) override;
  void modify(ibv_qp_attr& attr, int mask) override;
  void query(ibv_qp_attr& attr, int mask, ibv_qp_init_attr& init) override;
  void close() override;
  ibv_qp* real() override { return qp_.get(); }

 private:
  Owned<ibv_qp> qp_;
  const ibv_qp* address_ = nullptr;  // For once the queue pair is gone.
};

}  // namespace verbshim
