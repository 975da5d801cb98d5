#include "emul/qp/queue_pair.h"

#include <cstring>

namespace verbshim {

QueuePair::QueuePair(DeviceContext& ctx, const ibv_qp_init_attr_ex& attr) : ctx_(ctx), proxy_{} {
  memset(proxy_.room, 0, sizeof(proxy_.room));
  proxy_.owner = this;
  ibv_qp& qp = proxy_.qp;
  qp.context = ctx.device.context();
  qp.qp_context = attr.qp_context;
  qp.pd = (attr.comp_mask & IBV_QP_INIT_ATTR_PD) != 0 ? attr.pd : nullptr;
  qp.send_cq = attr.send_cq;
  qp.recv_cq = attr.recv_cq;
  qp.srq = attr.srq;
  qp.handle = kProxyHandle;
  qp.state = IBV_QPS_RESET;
  qp.qp_type = attr.qp_type;
  pthread_mutex_init(&qp.mutex, nullptr);
  pthread_cond_init(&qp.cond, nullptr);
}

QueuePair::~QueuePair() { ctx_.events->retire(proxy_.qp); }

void QueuePair::emulate_inline_data(const ibv_qp_cap& cap) {
  inline_ = std::make_unique<InlineSender>(ctx_.device, proxy_.sends_through, cap);
  proxy_.sends_through = nullptr;
}

int QueuePair::post_send(ibv_send_wr* wr, ibv_send_wr** bad_wr) {
  if (inline_) return inline_->post(wr, bad_wr);
  *bad_wr = wr;
  return EINVAL;
}

int QueuePair::post_recv(ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  *bad_wr = wr;
  return EINVAL;
}

void QueuePair::describe(ibv_qp_attr& attr, ibv_qp_init_attr& init) const {
  if (inline_) attr.cap.max_inline_data = init.cap.max_inline_data = inline_->max_bytes();
  init.qp_context = proxy_.qp.qp_context;
  init.send_cq = proxy_.qp.send_cq;
  init.recv_cq = proxy_.qp.recv_cq;
  init.srq = proxy_.qp.srq;
  init.qp_type = proxy_.qp.qp_type;
}

}  // namespace verbshim
