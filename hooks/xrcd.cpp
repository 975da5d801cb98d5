#include "common/log.h"
#include "emul/xrc/target_qp.h"
#include "hooks/boundary.h"
#include "hooks/context.h"

namespace verbshim {
namespace {

bool has_all(uint32_t mask, uint32_t wanted) { return (mask & wanted) == wanted; }

ibv_xrcd* open_xrcd(ibv_context* context, ibv_xrcd_init_attr* init) {
  Context& state = Context::of(context);
  return returning_object([&] {
    if (!state.features().xrc) return check(state.vendor().open_xrcd(context, init));
    if (init->comp_mask >= IBV_XRCD_INIT_ATTR_RESERVED) fail(EOPNOTSUPP);
    if (!has_all(init->comp_mask, IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS)) fail(EINVAL);
    state.begin_emulating();
    const auto domain = std::make_shared<XrcDomain>(state.ctx, init->fd, init->oflags);
    state.objects.keep(domain->xrcd(), domain, {});
    log(LogLevel::info, "%s: emulating XRC in a %s domain", state.ctx.device.name(),
        init->fd == -1 ? "private" : "shared");
    return domain->xrcd();
  });
}

int close_xrcd(ibv_xrcd* xrcd) {
  Context& state = Context::of(xrcd->context);
  return returning_errno([&] {
    if (!state.features().xrc) return check(state.vendor().close_xrcd(xrcd));
    if (state.objects.is_in_use(xrcd)) fail(EBUSY);
    if (!state.inherited()) state.objects.discard(xrcd);
  });
}

ibv_qp* open_qp(ibv_context* context, ibv_qp_open_attr* open) {
  Context& state = Context::of(context);
  return returning_object([&] {
    if (!state.features().xrc) return check(state.vendor().open_qp(context, open));
    if (open->comp_mask >= IBV_QP_OPEN_ATTR_RESERVED) fail(EOPNOTSUPP);
    if (!has_all(open->comp_mask,
                 IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE) ||
        open->qp_type != IBV_QPT_XRC_RECV || open->qp_num == 0) {
      fail(EINVAL);
    }
    ibv_qp_init_attr_ex attr{};
    attr.qp_type = IBV_QPT_XRC_RECV;
    if (has_all(open->comp_mask, IBV_QP_OPEN_ATTR_CONTEXT)) attr.qp_context = open->qp_context;
    const auto qp =
        std::make_shared<XrcTargetQp>(state.domain(open->xrcd), state.pool, attr, open->qp_num);
    state.objects.keep(&qp->proxy().qp, qp, {open->xrcd});
    return &qp->proxy().qp;
  });
}

}  // namespace

void add_xrcd_hooks(DeviceOps& ops) {
  ops.close_xrcd = close_xrcd;
  ops.open_qp = open_qp;
  ops.open_xrcd = open_xrcd;
}

}  // namespace verbshim
