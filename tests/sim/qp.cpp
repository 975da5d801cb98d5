// The life and the states of a queue pair.

#include <algorithm>
#include <cstring>

#include "tests/sim/objects.h"

namespace sim {
namespace {

constexpr uint32_t extended_qp_flag = 2;

bool fits(const ibv_qp_cap& cap) {
  return cap.max_send_wr <= max_queue_depth && cap.max_recv_wr <= max_queue_depth &&
         cap.max_send_sge <= max_sge && cap.max_recv_sge <= network().personality.max_recv_sge &&
         (cap.max_inline_data <= max_inline || !network().personality.honours_inline);
}

uint64_t supported_send_ops(ibv_qp_type type) {
  uint64_t ops = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
  if (type == IBV_QPT_UD) return ops;
  ops |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_BIND_MW |
         IBV_QP_EX_WITH_LOCAL_INV | IBV_QP_EX_WITH_SEND_WITH_INV;
  if (type == IBV_QPT_UC) return ops;
  ops |= IBV_QP_EX_WITH_RDMA_READ;
  if (is_iwarp()) return ops;
  return ops | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
}

ibv_qp* create_qp_ex(ibv_context* context, ibv_qp_init_attr_ex* init) {
  const Lock lock(context);
  if (fails("create_qp")) return nullptr;
  const ibv_qp_type type = init->qp_type;
  const bool extended = (init->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0;
  if ((type == IBV_QPT_RC && !network().personality.has_rc) ||
      (type != IBV_QPT_RC && (is_iwarp() || (type != IBV_QPT_UC && type != IBV_QPT_UD))) ||
      (init->comp_mask & ~(IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)) != 0 ||
      (extended && (init->send_ops_flags & ~supported_send_ops(type)) != 0)) {
    return refuse(EOPNOTSUPP);
  }
  Srq* srq = init->srq != nullptr ? &own<Srq>(init->srq) : nullptr;
  if ((init->comp_mask & IBV_QP_INIT_ATTR_PD) == 0 || init->send_cq == nullptr ||
      init->recv_cq == nullptr || init->send_cq->context != context ||
      init->recv_cq->context != context || init->pd->context != context || !fits(init->cap)) {
    return refuse(EINVAL);
  }

  Host& host = host_of(context);
  if (type == IBV_QPT_RC && host.usage.rc_qps >= host.rc_qp_limit) return refuse(ENOMEM);
  Qp& qp = create<Qp, ibv_qp>(context);
  ibv_qp& base = qp.qp_base;
  base.srq = srq;
  if (srq != nullptr) srq->members.push_back(&qp);
  base.qp_context = init->qp_context;
  base.pd = init->pd;
  base.send_cq = init->send_cq;
  base.recv_cq = init->recv_cq;
  base.qp_type = type;
  do {
    base.qp_num = host.next_qp_number++;
  } while (!host.qps.emplace(base.qp_num, &qp).second);
  qp.host = &host;
  qp.attr.cap = init->cap;
  qp.signal_all = init->sq_sig_all != 0;
  if (extended) {
    qp.provider_flags = extended_qp_flag;
    add_builders(qp);
  }
  ++own<Pd>(base.pd).users;
  ++send_cq(qp).users;
  ++recv_cq(qp).users;
  ++host.usage.qps;
  if (type == IBV_QPT_RC) ++host.usage.rc_qps;
  network().totals.most_rc_qps = std::max(network().totals.most_rc_qps, host.usage.rc_qps);
  return &base;
}

ibv_qp* create_qp(ibv_pd* pd, ibv_qp_init_attr* init) {
  ibv_qp_init_attr_ex extended{};
  std::memcpy(&extended, init, offsetof(ibv_qp_init_attr_ex, comp_mask));
  extended.comp_mask = IBV_QP_INIT_ATTR_PD;
  extended.pd = pd;
  if (!network().personality.creates_qp_through_ex) return create_qp_ex(pd->context, &extended);
  ibv_qp* qp = verbs_get_ctx(pd->context)->create_qp_ex(pd->context, &extended);
  init->cap = extended.cap;
  return qp;
}

// Drops all work without completing it.
void clear(Qp& qp) {
  wake_peer(qp);
  break_iwarp_connection(qp);
  cancel(qp.timer);
  cancel(qp.flush_timer);
  std::erase(network().runnable, &qp);
  qp.sends.truncate(0);
  qp.receives.truncate(0);
  send_cq(qp).forget(qp);
  recv_cq(qp).forget(qp);
  qp.executed = qp.send_slots_used = qp.unsignalled = 0;
  qp.runnable = false;
  qp.waits_for = Qp::Wait::nothing;
  qp.peer_host = nullptr;
  const ibv_qp_cap cap = qp.attr.cap;
  qp.attr = {};
  qp.attr.cap = cap;
}

struct Attributes {
  int required;
  int optional;
};

// What the kernel wants for a change of state, or nothing if there is no such change.
std::optional<Attributes> transition(ibv_qp_type type, ibv_qp_state from, ibv_qp_state to) {
  const auto by_type = [type](int datagram, int connected, int reliable_too) {
    return type == IBV_QPT_UD ? datagram : connected | (type == IBV_QPT_RC ? reliable_too : 0);
  };
  const int access = by_type(IBV_QP_QKEY, IBV_QP_ACCESS_FLAGS, 0);
  const int init = IBV_QP_PKEY_INDEX | IBV_QP_PORT | access;
  const int running = IBV_QP_CUR_STATE | access | by_type(0, 0, IBV_QP_MIN_RNR_TIMER);
  if (to == IBV_QPS_RESET || to == IBV_QPS_ERR) return Attributes{0, 0};
  if (from == IBV_QPS_RESET && to == IBV_QPS_INIT) return Attributes{init, 0};
  if (from == IBV_QPS_INIT && to == IBV_QPS_INIT) return Attributes{0, init};
  if (from == IBV_QPS_INIT && to == IBV_QPS_RTR) {
    return Attributes{by_type(0, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
                              IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
                      IBV_QP_PKEY_INDEX | access};
  }
  if (from == IBV_QPS_RTR && to == IBV_QPS_RTS) {
    constexpr int retries =
        IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    return Attributes{IBV_QP_SQ_PSN | by_type(0, 0, retries), running};
  }
  if (from == IBV_QPS_RTS && to == IBV_QPS_RTS) return Attributes{0, running};
  return std::nullopt;
}

bool allowed(const Qp& qp, const ibv_qp_attr& attr, int mask, ibv_qp_state to) {
  const ibv_qp_state from = qp.attr.qp_state;
  // Only the connection manager connects an iWARP queue pair, and only once.
  if (is_iwarp())
    return to == from || to == IBV_QPS_ERR || (from < IBV_QPS_RTS && to < IBV_QPS_RTS);
  const auto wanted = transition(qp.qp_base.qp_type, from, to);
  if (!wanted || (mask & wanted->required) != wanted->required ||
      (mask & ~(wanted->required | wanted->optional | IBV_QP_STATE)) != 0) {
    return false;
  }
  const bool lacks_gid = (mask & IBV_QP_AV) != 0 && attr.ah_attr.is_global == 0;
  if (lacks_gid && network().personality.link != Link::infiniband) return false;
  return (mask & IBV_QP_PORT) == 0 || attr.port_num == 1;
}

int modify_qp(ibv_qp* public_qp, ibv_qp_attr* attr, int mask) {
  const Lock lock(public_qp->context);
  if (fails("modify_qp")) return errno;
  Qp& qp = own<Qp>(public_qp);
  const ibv_qp_state to = (mask & IBV_QP_STATE) != 0 ? attr->qp_state : qp.attr.qp_state;
  const Reset reset = network().personality.reset;
  if (reset == Reset::is_ignored && to < IBV_QPS_RTS && qp.attr.qp_state >= IBV_QPS_RTS) return 0;
  if (reset == Reset::fails && to == IBV_QPS_RESET && qp.attr.qp_state != IBV_QPS_RESET) {
    qp.failed_by_reset = true;
    fail(qp);
  }
  if (qp.failed_by_reset) return 0;
  if (!allowed(qp, *attr, mask, to)) return errno = EINVAL;

  const auto copy = [&](int flag, auto field) {
    if ((mask & flag) != 0) qp.attr.*field = attr->*field;
  };
  copy(IBV_QP_ACCESS_FLAGS, &ibv_qp_attr::qp_access_flags);
  copy(IBV_QP_PORT, &ibv_qp_attr::port_num);
  copy(IBV_QP_QKEY, &ibv_qp_attr::qkey);
  copy(IBV_QP_AV, &ibv_qp_attr::ah_attr);
  copy(IBV_QP_PATH_MTU, &ibv_qp_attr::path_mtu);
  copy(IBV_QP_TIMEOUT, &ibv_qp_attr::timeout);
  copy(IBV_QP_RETRY_CNT, &ibv_qp_attr::retry_cnt);
  copy(IBV_QP_RNR_RETRY, &ibv_qp_attr::rnr_retry);
  copy(IBV_QP_RQ_PSN, &ibv_qp_attr::rq_psn);
  copy(IBV_QP_SQ_PSN, &ibv_qp_attr::sq_psn);
  copy(IBV_QP_MAX_QP_RD_ATOMIC, &ibv_qp_attr::max_rd_atomic);
  copy(IBV_QP_MAX_DEST_RD_ATOMIC, &ibv_qp_attr::max_dest_rd_atomic);
  copy(IBV_QP_MIN_RNR_TIMER, &ibv_qp_attr::min_rnr_timer);
  copy(IBV_QP_DEST_QPN, &ibv_qp_attr::dest_qp_num);
  if ((mask & IBV_QP_AV) != 0) qp.peer_host = find_host(*qp.host, attr->ah_attr);

  if (to == IBV_QPS_RESET) {
    clear(qp);
  } else if (to == IBV_QPS_ERR) {
    fail(qp);
  } else {
    qp.attr.qp_state = to;
    wake_peer(qp);
  }
  return 0;
}

int query_qp(ibv_qp* public_qp, ibv_qp_attr* attr, int /*mask*/, ibv_qp_init_attr* init) {
  const Lock lock(public_qp->context);
  if (fails("query_qp")) return errno;
  const Qp& qp = own<Qp>(public_qp);
  *attr = qp.attr;
  attr->cur_qp_state = attr->qp_state;
  *init = {public_qp->qp_context, public_qp->send_cq, public_qp->recv_cq,   nullptr,
           qp.attr.cap,           public_qp->qp_type, qp.signal_all ? 1 : 0};
  return 0;
}

int destroy_qp(ibv_qp* qp) {
  std::unique_ptr<Object> owner;
  {
    const Lock lock(qp->context);
    if (release_fails("destroy_qp")) return errno;
    const auto is_its = [&](const auto& member) { return member.second == &own<Qp>(qp); };
    if (std::ranges::any_of(network().multicast, is_its)) return errno = EBUSY;
    own<Qp>(qp).release();
    owner = state_of(qp->context).objects.take(qp->handle);
  }
  await_acknowledgements(qp->mutex, qp->cond, qp->events_completed,
                         reinterpret_cast<Qp*>(qp)->async_events);
  return 0;
}

int attach_mcast(ibv_qp* qp, const ibv_gid* group, uint16_t /*lid*/) {
  const Lock lock(qp->context);
  if (fails("attach_mcast")) return errno;
  if (qp->qp_type != IBV_QPT_UD || group->raw[0] != 0xff) return EINVAL;
  network().multicast.emplace_back(*group, &own<Qp>(qp));
  return 0;
}

int detach_mcast(ibv_qp* qp, const ibv_gid* group, uint16_t /*lid*/) {
  const Lock lock(qp->context);
  const size_t removed = std::erase_if(network().multicast, [&](const auto& member) {
    return member.second == &own<Qp>(qp) && std::memcmp(&member.first, group, sizeof *group) == 0;
  });
  return removed != 0 ? 0 : EINVAL;
}

}  // namespace

bool Qp::release() {
  clear(*this);
  std::erase_if(network().multicast, [this](const auto& member) { return member.second == this; });
  if (async_events != 0) async_events -= state_of(qp_base.context).async_events.withdraw(this);
  if (qp_base.srq != nullptr) std::erase(own<Srq>(qp_base.srq).members, this);
  host->qps.erase(qp_base.qp_num);
  --own<Pd>(qp_base.pd).users;
  --send_cq(*this).users;
  --recv_cq(*this).users;
  --host->usage.qps;
  if (qp_base.qp_type == IBV_QPT_RC) --host->usage.rc_qps;
  return true;
}

void add_qp_ops(Ops& ops) {
  const ibv_context_ops& slots = ops.slots.context.ops;
  const Personality& personality = network().personality;
  ops.set(slots._compat_create_qp, create_qp);
  if (personality.has_qp_ex) ops.set(ops.slots.create_qp_ex, create_qp_ex);
  ops.set(slots._compat_modify_qp, modify_qp);
  if (personality.has_query_qp) ops.set(slots._compat_query_qp, query_qp);
  ops.set(slots._compat_destroy_qp, destroy_qp);
  ops.set(slots._compat_attach_mcast, attach_mcast);
  ops.set(slots._compat_detach_mcast, detach_mcast);
}

}  // namespace sim
