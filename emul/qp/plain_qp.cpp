#include "emul/qp/plain_qp.h"

namespace verbshim {

PlainQp::PlainQp(DeviceContext& ctx, ibv_qp_init_attr_ex& attr) : QueuePair(ctx, attr) {
  ibv_qp_init_attr_ex real = attr;
  real.qp_context = &proxy_.qp;
  qp_ = ctx.device.create_qp(real);
  address_ = qp_.get();
  ctx.events->add_proxy(address_, &proxy_.qp);
  attr.cap = real.cap;
  proxy_.qp.qp_num = qp_->qp_num;
  proxy_.sends_through = qp_.get();
}

PlainQp::~PlainQp() {
  qp_.reset();
  ctx_.events->remove_proxy(address_, &proxy_.qp);
}

int PlainQp::post_recv(ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  return ctx_.device.ops.post_recv(qp_.get(), wr, bad_wr);
}

void PlainQp::modify(ibv_qp_attr& attr, int mask) {
  check(ctx_.device.modify(qp_.get(), attr, mask));
}

void PlainQp::query(ibv_qp_attr& attr, int mask, ibv_qp_init_attr& init) {
  check(ctx_.device.query(qp_.get(), attr, mask, init));
  describe(attr, init);
}

void PlainQp::close() {
  Device::destroy(qp_, ctx_.device.ops.destroy_qp);
  // A thread that has read one of its events may still be inside note_fatal().
  ctx_.events->retire(proxy_.qp);
}

}  // namespace verbshim
