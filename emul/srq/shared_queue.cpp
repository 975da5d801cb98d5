#include "emul/srq/shared_queue.h"

namespace verbshim {
namespace {

uint32_t checked_entries(const DeviceContext& ctx, const ibv_srq_attr& attr) {
  if (attr.max_wr == 0 || attr.max_wr > max_srq_entries(ctx.device, ctx.options) ||
      attr.max_sge > kMaxReceiveSge) {
    fail(EINVAL);
  }
  return attr.max_wr;
}

}  // namespace

SharedQueue::SharedQueue(DeviceContext& ctx, ibv_pd* pd, ibv_srq_attr& attr, void* srq_context)
    : queue_(ctx, pd, checked_entries(ctx, attr), std::max(attr.max_sge, 1U), srq()) {
  attr.max_sge = std::max(attr.max_sge, 1U);
  proxy_.owner = this;
  proxy_.queue = &queue_;
  proxy_.srq.context = ctx.device.context();
  proxy_.srq.srq_context = srq_context;
  proxy_.srq.pd = pd;
  proxy_.srq.handle = kProxyHandle;
  pthread_mutex_init(&proxy_.srq.mutex, nullptr);
  pthread_cond_init(&proxy_.srq.cond, nullptr);
}

SharedQueue::~SharedQueue() { queue_.ctx().events->retire(proxy_.srq); }

}  // namespace verbshim
