#include "emul/qp/qp_states.h"

#include "common/error.h"

namespace verbshim {
namespace {

constexpr int kNoSuchStep = -1;

// What a step must set. More may come, since librdmacm gives XRC the attributes of RC.
int required(ibv_qp_type type, ibv_qp_state from, ibv_qp_state to) {
  const bool datagrams = type == IBV_QPT_UD;
  if (to == IBV_QPS_RESET || to == IBV_QPS_ERR) return 0;
  if (from == IBV_QPS_RESET && to == IBV_QPS_INIT) {
    return IBV_QP_PKEY_INDEX | IBV_QP_PORT | (datagrams ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
  }
  if (from == IBV_QPS_INIT && to == IBV_QPS_RTR) {
    if (datagrams) return 0;
    return IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
           (type == IBV_QPT_XRC_RECV ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0);
  }
  if (from == IBV_QPS_RTR && to == IBV_QPS_RTS) {
    if (datagrams) return IBV_QP_SQ_PSN;
    return IBV_QP_TIMEOUT | IBV_QP_SQ_PSN |
           (type == IBV_QPT_XRC_SEND ? IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC
                                     : 0);
  }
  // A receive queue pair need never go past RTR, so it can be adjusted there.
  const bool adjustable =
      to == IBV_QPS_INIT || to == IBV_QPS_RTS || (to == IBV_QPS_RTR && type == IBV_QPT_XRC_RECV);
  return from == to && adjustable ? 0 : kNoSuchStep;
}

}  // namespace

void apply_modification(ibv_qp_type type, uint8_t port_count, ibv_qp_attr& current,
                        const ibv_qp_attr& attr, int mask) {
  const auto has = [mask](int field) { return (mask & field) != 0; };
  const ibv_qp_state next = has(IBV_QP_STATE) ? attr.qp_state : current.qp_state;
  const int needed = required(type, current.qp_state, next);
  const auto bad_port = [&](uint8_t port) { return port == 0 || port > port_count; };
  if (needed == kNoSuchStep || (has(IBV_QP_QKEY) && type != IBV_QPT_UD) ||
      (mask & needed) != needed ||
      (has(IBV_QP_CUR_STATE) && attr.cur_qp_state != current.qp_state) ||
      (has(IBV_QP_PORT) && bad_port(attr.port_num)) ||
      (has(IBV_QP_AV) && bad_port(attr.ah_attr.port_num)) ||
      (has(IBV_QP_AV | IBV_QP_DEST_QPN) && (needed & IBV_QP_AV) == 0)) {
    fail(EINVAL);
  }
  record_modification(current, attr, mask);
}

void record_modification(ibv_qp_attr& current, const ibv_qp_attr& attr, int mask) {
  const ibv_qp_state next = (mask & IBV_QP_STATE) != 0 ? attr.qp_state : current.qp_state;
  const auto take = [&](int field, auto member) {
    if ((mask & field) != 0) current.*member = attr.*member;
  };
  take(IBV_QP_ACCESS_FLAGS, &ibv_qp_attr::qp_access_flags);
  take(IBV_QP_PKEY_INDEX, &ibv_qp_attr::pkey_index);
  take(IBV_QP_PORT, &ibv_qp_attr::port_num);
  take(IBV_QP_QKEY, &ibv_qp_attr::qkey);
  take(IBV_QP_AV, &ibv_qp_attr::ah_attr);
  take(IBV_QP_PATH_MTU, &ibv_qp_attr::path_mtu);
  take(IBV_QP_TIMEOUT, &ibv_qp_attr::timeout);
  take(IBV_QP_RETRY_CNT, &ibv_qp_attr::retry_cnt);
  take(IBV_QP_RNR_RETRY, &ibv_qp_attr::rnr_retry);
  take(IBV_QP_RQ_PSN, &ibv_qp_attr::rq_psn);
  take(IBV_QP_MAX_QP_RD_ATOMIC, &ibv_qp_attr::max_rd_atomic);
  take(IBV_QP_MIN_RNR_TIMER, &ibv_qp_attr::min_rnr_timer);
  take(IBV_QP_SQ_PSN, &ibv_qp_attr::sq_psn);
  take(IBV_QP_MAX_DEST_RD_ATOMIC, &ibv_qp_attr::max_dest_rd_atomic);
  take(IBV_QP_DEST_QPN, &ibv_qp_attr::dest_qp_num);
  take(IBV_QP_PATH_MIG_STATE, &ibv_qp_attr::path_mig_state);
  take(IBV_QP_ALT_PATH, &ibv_qp_attr::alt_ah_attr);
  take(IBV_QP_ALT_PATH, &ibv_qp_attr::alt_pkey_index);
  take(IBV_QP_ALT_PATH, &ibv_qp_attr::alt_port_num);
  take(IBV_QP_ALT_PATH, &ibv_qp_attr::alt_timeout);
  if (next == IBV_QPS_RESET) current = {};
  current.qp_state = current.cur_qp_state = next;
}

}  // namespace verbshim
