#include "hooks/qp_records.h"

#include <cstring>

#include "emul/qp/qp_states.h"

namespace verbshim {

void QpRecords::add(const ibv_qp* qp, std::unique_ptr<Record> record) {
  const Guard guard(lock_);
  records_[qp].swap(record);
}

std::unique_ptr<QpRecords::Record> QpRecords::remove(const ibv_qp* qp) {
  const Guard guard(lock_);
  auto node = records_.extract(qp);
  return node ? std::move(node.mapped()) : nullptr;
}

void QpRecords::note_modification(const ibv_qp* qp, const ibv_qp_attr& attr, int mask) {
  const Guard guard(lock_);
  const auto found = records_.find(qp);
  if (found != records_.end()) record_modification(found->second->attr, attr, mask);
}

void QpRecords::note_fatal(const ibv_qp* qp) {
  const Guard guard(lock_);
  const auto found = records_.find(qp);
  // The event may be read after a reset, and a queue pair that is not connected does not fail.
  if (found != records_.end() && found->second->attr.qp_state >= IBV_QPS_RTR) {
    found->second->attr.qp_state = IBV_QPS_ERR;
  }
}

bool QpRecords::signals_all(const ibv_qp* qp) {
  const Guard guard(lock_);
  const auto found = records_.find(qp);
  return found != records_.end() && found->second->signals_all;
}

// The device fails a queue pair by itself, and the program's polls do not pass through the plugin.
ibv_qp_state QpRecords::present_state(ibv_qp* real, ibv_qp_state requested) {
  // On iWARP the kernel also connects it.
  ibv_qp_attr attr{};
  ibv_qp_init_attr init{};
  if (ctx_.device.is_iwarp() && ctx_.device.query(real, attr, IBV_QP_STATE, init) == 0) {
    return attr.qp_state;
  }
  if (requested == IBV_QPS_RESET) return requested;
  // mana's provider keeps this field true.
  if (std::atomic_ref(real->state).load(std::memory_order_relaxed) == IBV_QPS_ERR)
    return IBV_QPS_ERR;
  const bool has_failed = requested == IBV_QPS_RTS && real->qp_type == IBV_QPT_RC &&
                          ctx_.capabilities.modify_reveals_errors() &&
                          ctx_.device.move_to(real, IBV_QPS_RTS) == EINVAL;
  return has_failed ? IBV_QPS_ERR : requested;
}

void QpRecords::query(ibv_qp* qp, ibv_qp* real, ibv_qp_attr& attr, ibv_qp_init_attr& init) {
  std::unique_lock guard(lock_);
  const auto found = records_.find(qp);
  if (found == records_.end()) fail(EOPNOTSUPP);
  const Record& record = *found->second;
  ibv_qp_attr known = record.attr;
  known.cap = record.cap;
  init = {qp->qp_context,
          qp->send_cq,
          qp->recv_cq,
          qp->srq,
          record.cap,
          qp->qp_type,
          record.signals_all ? 1 : 0};
  guard.unlock();
  known.qp_state = known.cur_qp_state = present_state(real, known.qp_state);
  // The struct of a program that is older than rate_limit ends before it.
  memcpy(&attr, &known, offsetof(ibv_qp_attr, rate_limit));
}

}  // namespace verbshim
