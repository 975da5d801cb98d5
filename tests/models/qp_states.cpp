#include "tests/models/qp_states.h"

#include "tests/models/transport.h"

namespace model {
namespace {

int reset(Qp& qp) {
  if (qp.state == IBV_QPS_RESET) return 0;
  if (profile().reset == Reset::ignored_once_connected) return 0;
  if (profile().reset == Reset::fails_for_good) {
    fail(qp);
    qp.attr.qp_state = IBV_QPS_RESET;
    return 0;
  }
  cancel_timer(qp.timer);
  qp.current.reset();
  qp.unanswered_since.reset();
  qp.rnr_naks = 0;
  qp.peer_host = nullptr;
  qp.state = IBV_QPS_RESET;
  qp.attr = {};
  qp.reset();
  return 0;
}

bool may_advance(ibv_qp_state from, ibv_qp_state to) {
  // Only the connection manager connects an iWARP queue pair.
  if (profile().is_iwarp) return from < IBV_QPS_RTS && to < IBV_QPS_RTS;
  return from <= IBV_QPS_RTS && (to == from + 1 || (to == from && to != IBV_QPS_RTR));
}

}  // namespace

int change_state(Qp& qp, ibv_qp_state next, const DriverData& data) {
  if (next == IBV_QPS_RESET) return reset(qp);
  if (next == IBV_QPS_SQD && profile().is_iwarp) {
    if (qp.state == IBV_QPS_RTS) fail(qp);
    return 0;
  }
  if (next == IBV_QPS_ERR) {
    if (qp.state == IBV_QPS_ERR && qp.asks_for_another_flush(data)) flush_later(qp);
    fail(qp);
    qp.attr.qp_state = IBV_QPS_ERR;
    return 0;
  }
  if (profile().reset == Reset::ignored_once_connected && qp.state >= IBV_QPS_RTS) return 0;
  if (next > IBV_QPS_RTS || !may_advance(qp.state, next)) return EINVAL;
  qp.state = qp.attr.qp_state = next;
  return 0;
}

}  // namespace model
