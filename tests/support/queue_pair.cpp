#include "tests/support/queue_pair.h"

namespace verbshim::test {
namespace {

constexpr uint8_t kOutstandingReads = 4;

void modify(ibv_qp* qp, ibv_qp_state state, ibv_qp_attr attr, int mask) {
  attr.qp_state = state;
  check(ibv_modify_qp(qp, &attr, mask | IBV_QP_STATE), "ibv_modify_qp");
}

ibv_recv_wr receive_request(uint64_t id, std::span<const ibv_sge> sges) {
  return {.wr_id = id,
          .next = nullptr,
          .sg_list = const_cast<ibv_sge*>(sges.data()),
          .num_sge = static_cast<int>(sges.size())};
}

}  // namespace

ibv_qp_init_attr init_attr(const QpSpec& spec) {
  ibv_qp_init_attr init{};
  init.qp_type = spec.type;
  init.send_cq = spec.send_cq;
  init.recv_cq = spec.recv_cq != nullptr ? spec.recv_cq : spec.send_cq;
  init.srq = spec.srq;
  init.cap.max_send_wr = spec.send_depth;
  init.cap.max_send_sge = spec.sges;
  init.cap.max_inline_data = spec.inline_bytes;
  if (spec.srq == nullptr) {
    init.cap.max_recv_wr = spec.recv_depth;
    init.cap.max_recv_sge = spec.sges;
  }
  return init;
}

Qp make_qp(ibv_pd* pd, const QpSpec& spec) {
  ibv_qp_init_attr init = init_attr(spec);
  if (spec.send_ops == 0) return Qp(check(ibv_create_qp(pd, &init), "ibv_create_qp"));

  ibv_qp_init_attr_ex extended{};
  extended.qp_type = init.qp_type;
  extended.send_cq = init.send_cq;
  extended.recv_cq = init.recv_cq;
  extended.srq = init.srq;
  extended.cap = init.cap;
  extended.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
  extended.pd = pd;
  extended.send_ops_flags = spec.send_ops;
  return Qp(check(ibv_create_qp_ex(pd->context, &extended), "ibv_create_qp_ex"));
}

Address address_of(ibv_qp* qp, int gid_index) {
  Address address{.gid = {}, .qpn = qp->qp_num};
  check(ibv_query_gid(qp->context, kPort, gid_index, &address.gid), "ibv_query_gid");
  return address;
}

void to_init(ibv_qp* qp, const LinkSpec& link) {
  ibv_qp_attr attr{};
  attr.port_num = kPort;
  attr.qp_access_flags = link.access;
  modify(qp, IBV_QPS_INIT, attr, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
}

void to_ready(ibv_qp* qp, const Address& peer, const LinkSpec& link) {
  ibv_qp_attr attr{};
  attr.ah_attr = route_to(peer.gid, link.gid_index);
  attr.path_mtu = link.mtu;
  attr.dest_qp_num = peer.qpn;
  attr.max_dest_rd_atomic = kOutstandingReads;
  attr.max_rd_atomic = kOutstandingReads;
  attr.min_rnr_timer = link.min_rnr_timer;
  attr.timeout = link.timeout;
  attr.retry_cnt = link.retry_count;
  attr.rnr_retry = link.rnr_retry;

  int receiving = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
  int sending = IBV_QP_SQ_PSN;
  if (qp->qp_type == IBV_QPT_RC || qp->qp_type == IBV_QPT_XRC_RECV) {
    receiving |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  }
  if (qp->qp_type != IBV_QPT_UC) {
    sending |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
  }
  modify(qp, IBV_QPS_RTR, attr, receiving);
  if (qp->qp_type != IBV_QPT_XRC_RECV) modify(qp, IBV_QPS_RTS, attr, sending);
}

void connect(ibv_qp* qp, const Address& peer, const LinkSpec& link) {
  to_init(qp, link);
  to_ready(qp, peer, link);
}

void connect_pair(ibv_qp* one, ibv_qp* other, const LinkSpec& link) {
  connect(one, address_of(other, link.gid_index), link);
  connect(other, address_of(one, link.gid_index), link);
}

void activate_ud(ibv_qp* qp, uint32_t qkey) {
  ibv_qp_attr attr{};
  attr.port_num = kPort;
  attr.qkey = qkey;
  modify(qp, IBV_QPS_INIT, attr, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
  modify(qp, IBV_QPS_RTR, attr, 0);
  modify(qp, IBV_QPS_RTS, attr, IBV_QP_SQ_PSN);
}

void set_state(ibv_qp* qp, ibv_qp_state state) { modify(qp, state, {}, 0); }

ibv_qp_state state_of(ibv_qp* qp) {
  ibv_qp_attr attr{};
  ibv_qp_init_attr init{};
  check(ibv_query_qp(qp, &attr, IBV_QP_STATE, &init), "ibv_query_qp");
  return attr.qp_state;
}

int try_post_send(ibv_qp* qp, const Send& send) {
  ibv_sge sge = send.sge;
  ibv_send_wr request{};
  request.wr_id = send.id;
  request.sg_list = &sge;
  request.num_sge = sge.length != 0 ? 1 : 0;
  request.opcode = send.opcode;
  request.send_flags = send.flags;
  request.imm_data = send.immediate;
  if (send.ah != nullptr) {
    request.wr.ud = {send.ah, send.qpn, send.qkey};
  } else {
    request.wr.rdma = {send.remote_address, send.rkey};
  }
  ibv_send_wr* bad = nullptr;
  return ibv_post_send(qp, &request, &bad);
}

int try_post_recv(ibv_qp* qp, uint64_t id, std::span<const ibv_sge> sges) {
  ibv_recv_wr request = receive_request(id, sges);
  ibv_recv_wr* bad = nullptr;
  return ibv_post_recv(qp, &request, &bad);
}

int try_post_recv(ibv_srq* srq, uint64_t id, std::span<const ibv_sge> sges) {
  ibv_recv_wr request = receive_request(id, sges);
  ibv_recv_wr* bad = nullptr;
  return ibv_post_srq_recv(srq, &request, &bad);
}

void post_send(ibv_qp* qp, const Send& send) { check(try_post_send(qp, send), "ibv_post_send"); }

void post_recv(ibv_qp* qp, uint64_t id, const ibv_sge& sge) {
  check(try_post_recv(qp, id, {&sge, 1}), "ibv_post_recv");
}

void post_recv(ibv_srq* srq, uint64_t id, const ibv_sge& sge) {
  check(try_post_recv(srq, id, {&sge, 1}), "ibv_post_srq_recv");
}

}  // namespace verbshim::test
