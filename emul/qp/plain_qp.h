#pragma once

#include "emul/qp/queue_pair.h"

namespace verbshim {

// Owns an ordinary queue pair that needs a proxy, since its CQ, its ibv_wr_*() calls or its inline
// data are emulated. It has no state that needs a lock.
class PlainQp final : public QueuePair {
 public:
  // `attr` gets the capabilities that the device granted.
  PlainQp(DeviceContext& ctx, ibv_qp_init_attr_ex& attr) : QueuePair(ctx, attr) {
    ibv_qp_init_attr_ex real = attr;
    real.qp_context = &proxy_.qp;
    qp_ = ctx.device.create_qp(real);
    address_ = qp_.get();
    ctx.events->add_proxy(address_, &proxy_.qp);
    attr.cap = real.cap;
    proxy_.qp.qp_num = qp_->qp_num;
    proxy_.sends_through = qp_.get();
  }
  ~PlainQp() override {
    qp_.reset();
    ctx_.events->remove_proxy(address_, &proxy_.qp);
  }

  int post_recv(ibv_recv_wr* wr, ibv_recv_wr** bad_wr) override {
    return ctx_.device.ops.post_recv(qp_.get(), wr, bad_wr);
  }
  void modify(ibv_qp_attr& attr, int mask) override {
    check(ctx_.device.modify(qp_.get(), attr, mask));
  }
  void query(ibv_qp_attr& attr, int mask, ibv_qp_init_attr& init) override {
    check(ctx_.device.query(qp_.get(), attr, mask, init));
    describe(attr, init);
  }
  void close() override {
    destroy_or_keep(qp_);
    // A thread that has read one of its events may still be inside note_fatal().
    ctx_.events->retire(proxy_.qp);
  }
  ibv_qp* real() override { return qp_.get(); }

 private:
  Owned<ibv_qp> qp_;
  const ibv_qp* address_ = nullptr;  // Only a lookup key once the queue pair is destroyed.
};

}  // namespace verbshim
