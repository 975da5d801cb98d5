#include "emul/gaps/plain_qp.h"

namespace verbshim {

PlainQp::PlainQp(Host& host, ibv_qp_init_attr_ex& attr) : QueuePair(host, attr) {
  ibv_qp_init_attr_ex real = attr;
  real.qp_context = &proxy_.qp;
  qp_ = host.device.create_qp(real);
  address_ = qp_.get();
  host.events->disguise(address_, &proxy_.qp);
  attr.cap = real.cap;
  proxy_.qp.qp_num = qp_->qp_num;
  proxy_.sends_through = qp_.get();
}

PlainQp::~PlainQp() {
  qp_.reset();
  host_.events->drop_disguise(address_, &proxy_.qp);
}

int PlainQp::post_recv(ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  return host_.device.ops.post_recv(qp_.get(), wr, bad_wr);
}

void PlainQp::modify(ibv_qp_attr& attr, int mask) {
  check(host_.device.modify(qp_.get(), attr, mask));
}

void PlainQp::query(ibv_qp_attr& attr, int mask, ibv_qp_init_attr& init) {
  check(host_.device.query(qp_.get(), attr, mask, init));
  describe(attr, init);
}

void PlainQp::close() {
  host_.device.destroy(qp_);
  // A thread that has read one of its events may still be inside note_fatal().
  host_.events->retire(proxy_.qp);
}

}  // namespace verbshim
