#include <cstring>

#include "emul/log.h"
#include "emul/rd/rd_qp.h"
#include "emul/srq/member_qp.h"
#include "emul/work_batch.h"
#include "emul/xrc/sender_qp.h"
#include "emul/xrc/target_qp.h"
#include "hooks/boundary.h"
#include "hooks/context.h"
#include "hooks/qp_ex.h"

namespace verbshim {
namespace {

bool wants_rd(Context& state, const ibv_qp_init_attr_ex& attr, const SharedQueue* srq) {
  if (attr.qp_type != IBV_QPT_UD || state.host.options.rd == RdMode::off) return false;
  if (attr.srq == nullptr || srq != nullptr) return true;
  if (state.host.options.rd == RdMode::prefer) return false;
  log(LogLevel::error, "%s: reliable datagrams need an emulated SRQ; remove srq = off",
      state.host.device.name());
  fail(EOPNOTSUPP);
}

std::unique_ptr<QueuePair> emulate_xrc(Context& state, ibv_qp_init_attr_ex& attr) {
  if (attr.qp_type == IBV_QPT_XRC_RECV) {
    if ((attr.comp_mask & IBV_QP_INIT_ATTR_XRCD) == 0) fail(EINVAL);
    return std::make_unique<XrcTargetQp>(state.domain(attr.xrcd), state.pool, attr, 0);
  }
  if ((attr.comp_mask & IBV_QP_INIT_ATTR_PD) == 0 || attr.pd == nullptr) fail(EINVAL);
  WorkBatch::check_supported(state.host.device, attr);
  state.begin_emulating();
  return std::make_unique<XrcSenderQp>(state.pool.get(), state.cqs.shadow(attr.send_cq), attr);
}

// Returns null if the queue pair needs no emulation.
std::unique_ptr<QueuePair> emulate(Context& state, ibv_qp_init_attr_ex& attr) {
  if (attr.qp_type == IBV_QPT_XRC_SEND || attr.qp_type == IBV_QPT_XRC_RECV) {
    return state.features().xrc ? emulate_xrc(state, attr) : nullptr;
  }
  SharedQueue* srq = attr.srq != nullptr ? SrqProxy::of(attr.srq) : nullptr;
  const bool rd = wants_rd(state, attr, srq);
  if (srq == nullptr && !rd) return nullptr;
  const bool receives =
      attr.qp_type == IBV_QPT_RC || attr.qp_type == IBV_QPT_UC || attr.qp_type == IBV_QPT_UD;
  if (!receives || (attr.comp_mask & IBV_QP_INIT_ATTR_PD) == 0 || attr.pd == nullptr ||
      (srq != nullptr && (srq->number() != 0 || attr.srq->context != attr.pd->context))) {
    fail(EINVAL);
  }
  state.begin_emulating();
  ShadowCq& send_cq = state.cqs.shadow(attr.send_cq);
  ShadowCq& recv_cq = state.cqs.shadow(attr.recv_cq);
  if (!rd) {
    auto member = std::make_unique<MemberQp>(*srq, send_cq, recv_cq, attr);
    if (member->overrides_rnr()) state.platform.hook_rdmacm();
    return member;
  }
  WorkBatch::check_supported(state.host.device, attr);
  return std::make_unique<RdQp>(state.pool.get(), state.addresses, srq, send_cq, recv_cq, attr);
}

// The program's struct ends with the last field that its comp_mask names.
ibv_qp_init_attr_ex copy_of(const ibv_qp_init_attr_ex& attr) {
  ibv_qp_init_attr_ex copy{};
  size_t length = offsetof(ibv_qp_init_attr_ex, create_flags);
  if (attr.comp_mask >= IBV_QP_INIT_ATTR_CREATE_FLAGS)
    length = offsetof(ibv_qp_init_attr_ex, rwq_ind_tbl);
  if (attr.comp_mask >= IBV_QP_INIT_ATTR_IND_TABLE)
    length = offsetof(ibv_qp_init_attr_ex, source_qpn);
  if (attr.comp_mask >= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) length = sizeof(copy);
  memcpy(&copy, &attr, length);
  if ((attr.comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS) != 0 &&
      (attr.create_flags & IBV_QP_CREATE_SOURCE_QPN) != 0) {
    copy.source_qpn = attr.source_qpn;
  }
  return copy;
}

template <typename CreateReal>
ibv_qp* create(Context& state, ibv_qp_init_attr_ex attr, ibv_qp_cap& granted, CreateReal real) {
  return returning_object([&] {
    std::unique_ptr<QueuePair> qp = emulate(state, attr);
    if (!qp) return check(real());
    if ((attr.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0 &&
        attr.qp_type != IBV_QPT_XRC_RECV) {
      make_extended(state.platform, qp->proxy(), attr.cap);
    }
    granted = attr.cap;
    return state.keep(std::move(qp));
  });
}

ibv_qp* create_qp(ibv_pd* pd, ibv_qp_init_attr* init) {
  Context& state = Context::of(pd->context);
  ibv_qp_init_attr_ex attr{};
  memcpy(&attr, init, offsetof(ibv_qp_init_attr_ex, comp_mask));
  attr.comp_mask = IBV_QP_INIT_ATTR_PD;
  attr.pd = pd;
  return create(state, attr, init->cap, [&] { return state.vendor().create_qp(pd, init); });
}

ibv_qp* create_qp_ex(ibv_context* context, ibv_qp_init_attr_ex* init) {
  Context& state = Context::of(context);
  return create(state, copy_of(*init), init->cap,
                [&] { return state.vendor().create_qp_ex(context, init); });
}

const DeviceOps& vendor_of(const ibv_qp* qp) { return Context::of(qp->context).vendor(); }

int modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int mask) {
  const QpProxy* proxy = QpProxy::of(qp);
  if (proxy == nullptr) return vendor_of(qp).modify_qp(qp, attr, mask);
  return returning_errno([&] { proxy->owner->modify(*attr, mask); });
}

int query_qp(ibv_qp* qp, ibv_qp_attr* attr, int mask, ibv_qp_init_attr* init) {
  const QpProxy* proxy = QpProxy::of(qp);
  if (proxy == nullptr) return vendor_of(qp).query_qp(qp, attr, mask, init);
  return returning_errno([&] { proxy->owner->query(*attr, mask, *init); });
}

int destroy_qp(ibv_qp* qp) {
  Context& state = Context::of(qp->context);
  const QpProxy* proxy = QpProxy::of(qp);
  if (proxy == nullptr) return state.vendor().destroy_qp(qp);
  if (state.inherited()) return 0;
  return returning_errno([&] {
    proxy->owner->close();
    state.discard(*proxy->owner);
  });
}

// For a verb that only needs the real queue pair in place of a proxy.
template <auto kOp, auto kWithNoReal, typename Result, typename... Rest>
void pass_to_real(Result (*&hook)(ibv_qp*, Rest...)) {
  hook = [](ibv_qp* qp, Rest... rest) -> Result {
    const QpProxy* proxy = QpProxy::of(qp);
    ibv_qp* real = proxy != nullptr ? proxy->owner->real() : qp;
    if (real != nullptr) return (vendor_of(qp).*kOp)(real, rest...);
    errno = EOPNOTSUPP;
    return kWithNoReal;
  };
}

int attach_mcast(ibv_qp* qp, const ibv_gid* gid, uint16_t lid) {
  const QpProxy* proxy = QpProxy::of(qp);
  if (proxy == nullptr) return vendor_of(qp).attach_mcast(qp, gid, lid);
  return returning_errno([&] {
    if (proxy->owner->real() == nullptr) fail(EOPNOTSUPP);
    proxy->owner->note_multicast();
    check(vendor_of(qp).attach_mcast(proxy->owner->real(), gid, lid));
  });
}

int bind_mw(ibv_qp* qp, ibv_mw* mw, ibv_mw_bind* bind) {
  const QpProxy* proxy = QpProxy::of(qp);
  ibv_qp* real = proxy != nullptr ? proxy->sends_through : qp;
  return real != nullptr ? vendor_of(qp).bind_mw(real, mw, bind) : EOPNOTSUPP;
}

// Data that the plugin copies does not land in the order in which it was sent.
int query_qp_data_in_order(ibv_qp* qp, ibv_wr_opcode op, uint32_t flags) {
  return QpProxy::of(qp) != nullptr ? 0 : vendor_of(qp).query_qp_data_in_order(qp, op, flags);
}

// Counters in the device cannot count emulated completions.
int qp_attach_comp_cntr(ibv_qp* qp, void* counter, void* attr) {
  return QpProxy::of(qp) != nullptr ? EOPNOTSUPP
                                    : vendor_of(qp).qp_attach_comp_cntr(qp, counter, attr);
}

int post_send(ibv_qp* qp, ibv_send_wr* wr, ibv_send_wr** bad_wr) {
  const QpProxy* proxy = QpProxy::of(qp);
  if (proxy != nullptr && proxy->sends_through == nullptr)
    return proxy->owner->post_send(wr, bad_wr);
  return vendor_of(qp).post_send(proxy != nullptr ? proxy->sends_through : qp, wr, bad_wr);
}

int post_recv(ibv_qp* qp, ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  if (const QpProxy* proxy = QpProxy::of(qp)) return proxy->owner->post_recv(wr, bad_wr);
  return vendor_of(qp).post_recv(qp, wr, bad_wr);
}

}  // namespace

void add_qp_hooks(DeviceOps& ops) {
  ops.attach_mcast = attach_mcast;
  ops.create_qp = create_qp;
  ops.create_qp_ex = create_qp_ex;
  ops.destroy_qp = destroy_qp;
  ops.modify_qp = modify_qp;
  ops.qp_attach_comp_cntr = qp_attach_comp_cntr;
  ops.query_qp = query_qp;
  ops.query_qp_data_in_order = query_qp_data_in_order;
  pass_to_real<&DeviceOps::create_flow, nullptr>(ops.create_flow);
  pass_to_real<&DeviceOps::detach_mcast, EOPNOTSUPP>(ops.detach_mcast);
  pass_to_real<&DeviceOps::modify_qp_rate_limit, EOPNOTSUPP>(ops.modify_qp_rate_limit);
  pass_to_real<&DeviceOps::query_ece, EOPNOTSUPP>(ops.query_ece);
  pass_to_real<&DeviceOps::set_ece, EOPNOTSUPP>(ops.set_ece);
}

void add_qp_data_hooks(DeviceOps& ops) {
  ops.bind_mw = bind_mw;
  ops.post_recv = post_recv;
  ops.post_send = post_send;
}

}  // namespace verbshim
