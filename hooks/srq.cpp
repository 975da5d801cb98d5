#include "common/log.h"
#include "emul/xrc/xrc_srq.h"
#include "hooks/boundary.h"
#include "hooks/context.h"

namespace verbshim {
namespace {

ibv_srq* keep(Context& state, const std::shared_ptr<SharedQueue>& srq, const ibv_xrcd* domain) {
  state.objects.keep(srq->srq(), srq, {srq->srq()->pd, domain});
  return srq->srq();
}

ibv_srq* emulate(Context& state, ibv_pd* pd, ibv_srq_attr& attr, void* srq_context) {
  state.begin_emulating();
  ibv_srq* srq =
      keep(state, std::make_shared<SharedQueue>(state.ctx, pd, attr, srq_context), nullptr);
  log(LogLevel::info, "%s: emulating an SRQ of %u entries", state.ctx.device.name(), attr.max_wr);
  return srq;
}

// The device's own comes first, unless that is ruled out. pvrdma reports SRQs and may refuse all.
template <typename CreateReal>
ibv_srq* create_basic(Context& state, ibv_pd* pd, ibv_srq_attr& attr, void* srq_context,
                      CreateReal create_real) {
  if (!state.features().srq) {
    const ibv_srq_attr asked = attr;
    if (ibv_srq* real = create_real()) return real;
    const int error = errno;
    if (!state.emulates(state.ctx.options.srq, [&] { return state.ctx.capabilities.has_srq(); })) {
      fail(error);
    }
    attr = asked;
  }
  return emulate(state, pd, attr, srq_context);
}

ibv_srq* create_srq(ibv_pd* pd, ibv_srq_init_attr* init) {
  Context& state = Context::of(pd->context);
  return returning_object([&] {
    return create_basic(state, pd, init->attr, init->srq_context,
                        [&] { return state.vendor().create_srq(pd, init); });
  });
}

ibv_srq* create_srq_ex(ibv_context* context, ibv_srq_init_attr_ex* init) {
  Context& state = Context::of(context);
  return returning_object([&] {
    const auto has = [&](uint32_t field) { return (init->comp_mask & field) != 0; };
    const ibv_srq_type type = has(IBV_SRQ_INIT_ATTR_TYPE) ? init->srq_type : IBV_SRQT_BASIC;
    const auto create_real = [&] {
      if (!has(IBV_SRQ_INIT_ATTR_CQ)) return state.vendor().create_srq_ex(context, init);
      const RealCqIn swap(init->cq);
      return state.vendor().create_srq_ex(context, init);
    };
    const bool emulated = type == IBV_SRQT_BASIC ? state.features().srq
                                                 : type == IBV_SRQT_XRC && state.features().xrc;
    const bool is_known = init->comp_mask < IBV_SRQ_INIT_ATTR_RESERVED;
    const bool has_pd = has(IBV_SRQ_INIT_ATTR_PD) && init->pd != nullptr;
    if (type == IBV_SRQT_BASIC && is_known && has_pd) {
      return create_basic(state, init->pd, init->attr, init->srq_context, create_real);
    }
    if (!emulated) return check(create_real());
    if (!is_known) fail(EOPNOTSUPP);
    if (!has_pd) fail(EINVAL);
    if (!has(IBV_SRQ_INIT_ATTR_XRCD) || !has(IBV_SRQ_INIT_ATTR_CQ)) fail(EINVAL);
    return keep(state,
                std::make_shared<XrcSrq>(state.pool.get(), state.domain(init->xrcd),
                                         state.cqs.shadow(init->cq), *init),
                init->xrcd);
  });
}

int modify_srq(ibv_srq* srq, ibv_srq_attr* attr, int mask) {
  SharedQueue* shared = SrqProxy::of(srq);
  if (shared == nullptr) return Context::of(srq->context).vendor().modify_srq(srq, attr, mask);
  return returning_errno([&] { shared->queue().modify(*attr, mask); });
}

int query_srq(ibv_srq* srq, ibv_srq_attr* attr) {
  SharedQueue* shared = SrqProxy::of(srq);
  if (shared == nullptr) return Context::of(srq->context).vendor().query_srq(srq, attr);
  return returning_errno([&] { *attr = shared->queue().query(); });
}

int get_srq_num(ibv_srq* srq, uint32_t* number) {
  const SharedQueue* shared = SrqProxy::of(srq);
  if (shared == nullptr) return Context::of(srq->context).vendor().get_srq_num(srq, number);
  if (shared->number() == 0) return EOPNOTSUPP;
  *number = shared->number();
  return 0;
}

int destroy_srq(ibv_srq* srq) {
  Context& state = Context::of(srq->context);
  if (SrqProxy::of(srq) == nullptr) return state.vendor().destroy_srq(srq);
  return returning_errno([&] {
    if (state.objects.is_in_use(srq)) fail(EBUSY);
    if (!state.inherited()) state.objects.discard(srq);
  });
}

int post_srq_ops(ibv_srq* srq, ibv_ops_wr* op, ibv_ops_wr** bad_op) {
  if (SrqProxy::of(srq) == nullptr) {
    return Context::of(srq->context).vendor().post_srq_ops(srq, op, bad_op);
  }
  *bad_op = op;
  return EOPNOTSUPP;
}

int post_srq_recv(ibv_srq* srq, ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  if (srq->handle == kProxyHandle) return reinterpret_cast<SrqProxy*>(srq)->queue->post(wr, bad_wr);
  return Context::of(srq->context).vendor().post_srq_recv(srq, wr, bad_wr);
}

}  // namespace

void add_srq_hooks(DeviceOps& ops) {
  ops.create_srq = create_srq;
  ops.create_srq_ex = create_srq_ex;
  ops.destroy_srq = destroy_srq;
  ops.get_srq_num = get_srq_num;
  ops.modify_srq = modify_srq;
  ops.query_srq = query_srq;
}

void add_srq_data_hooks(DeviceOps& ops) {
  ops.post_srq_ops = post_srq_ops;
  ops.post_srq_recv = post_srq_recv;
}

}  // namespace verbshim
