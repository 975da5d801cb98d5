#include "hooks/boundary.h"
#include "hooks/context.h"

namespace verbshim {
namespace {

const DeviceOps& vendor_of(const ibv_qp* qp) { return Context::of(qp->context).vendor(); }

int modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int mask) {
  Context& state = Context::of(qp->context);
  const QpProxy* proxy = QpProxy::of(qp);
  const int error = proxy != nullptr ? returning_errno([&] { proxy->owner->modify(*attr, mask); })
                                     : state.vendor().modify_qp(qp, attr, mask);
  if (error == 0) state.qp_records.note_modification(qp, *attr, mask);
  return error;
}

int query_qp(ibv_qp* qp, ibv_qp_attr* attr, int mask, ibv_qp_init_attr* init) {
  Context& state = Context::of(qp->context);
  const QpProxy* proxy = QpProxy::of(qp);
  const Emulation& setting = state.ctx.options.query_qp;
  // RD and XRC queue pairs always answer for themselves.
  ibv_qp* real = proxy != nullptr ? proxy->owner->sender() : qp;
  if (setting != Emulation::always || real == nullptr) {
    const int error = proxy != nullptr
                          ? returning_errno([&] { proxy->owner->query(*attr, mask, *init); })
                          : state.vendor().query_qp(qp, attr, mask, init);
    if (!means_unsupported(errno_of(error)) || setting == Emulation::off || real == nullptr) {
      return error;
    }
  }
  return returning_errno([&] {
    state.features();
    state.qp_records.query(qp, real, *attr, *init);
    state.announce(setting, "ibv_query_qp");
  });
}

int destroy_qp(ibv_qp* qp) {
  Context& state = Context::of(qp->context);
  const QpProxy* proxy = QpProxy::of(qp);
  if (state.inherited()) return proxy != nullptr ? 0 : state.vendor().destroy_qp(qp);
  // Unlisted first: once it is gone, another thread's new queue pair may get the address.
  std::unique_ptr<QpRecords::Record> record = state.qp_records.remove(qp);
  const int error = proxy == nullptr ? state.vendor().destroy_qp(qp) : returning_errno([&] {
    proxy->owner->close();
    state.objects.discard(qp);
  });
  const int saved_errno = errno;
  returning_errno([&] {
    if (error != 0 && record) state.qp_records.add(qp, std::move(record));
    record.reset();
  });
  errno = saved_errno;
  return error;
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
  ibv_qp* real = proxy != nullptr ? proxy->owner->sender() : qp;
  if (real != nullptr) return vendor_of(qp).bind_mw(real, mw, bind);
  if (qp->qp_type != IBV_QPT_XRC_SEND) return EOPNOTSUPP;
  ibv_send_wr wr{};
  wr.wr_id = bind->wr_id;
  wr.opcode = IBV_WR_BIND_MW;
  wr.send_flags = bind->send_flags;
  wr.bind_mw = {mw, ibv_inc_rkey(mw->rkey), bind->bind_info};
  ibv_send_wr* bad = nullptr;
  const int error = proxy->owner->post_send(&wr, &bad);
  if (error == 0) mw->rkey = wr.bind_mw.rkey;
  return error;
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

// Returns the growable CQ that `cq`, the real CQ of a work queue, may overflow, or null.
GrowableCq* at_risk(const Context& state, const ibv_cq* cq) {
  const ShadowCq* shadow = cq != nullptr ? state.cqs.find(cq->handle) : nullptr;
  GrowableCq* growable = shadow != nullptr ? shadow->growable() : nullptr;
  return growable != nullptr && growable->may_overflow(cq) ? growable : nullptr;
}

int post_send_paced(ibv_qp* qp, ibv_send_wr* wr, ibv_send_wr** bad_wr) {
  Context& state = Context::of(qp->context);
  const QpProxy* proxy = QpProxy::of(qp);
  const ibv_qp* real = proxy != nullptr ? proxy->owner->sender() : qp;
  GrowableCq* cq = real != nullptr ? at_risk(state, real->send_cq) : nullptr;
  if (cq == nullptr) return post_send(qp, wr, bad_wr);
  const bool signals_all = state.qp_records.signals_all(qp);
  for (; wr != nullptr; wr = wr->next) {
    cq->make_room(signals_all || (wr->send_flags & IBV_SEND_SIGNALED) != 0);
    ibv_send_wr single = *wr;
    single.next = nullptr;
    if (const int error = post_send(qp, &single, bad_wr)) {
      *bad_wr = wr;
      return error;
    }
  }
  return 0;
}

int post_recv_paced(ibv_qp* qp, ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  GrowableCq* cq = at_risk(Context::of(qp->context), CqProxy::real_of(qp->recv_cq));
  if (cq != nullptr) cq->make_room(false);
  return post_recv(qp, wr, bad_wr);
}

}  // namespace

void add_qp_hooks(DeviceOps& ops) {
  ops.attach_mcast = attach_mcast;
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

void add_paced_data_hooks(DeviceOps& ops) {
  ops.post_recv = post_recv_paced;
  ops.post_send = post_send_paced;
}

}  // namespace verbshim
