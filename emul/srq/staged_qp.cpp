#include "emul/srq/staged_qp.h"

namespace verbshim {

StagedQp::StagedQp(ReceiveQueue& queue, CompletionQueue& recv_cq, ibv_qp_init_attr_ex& attr,
                   ibv_qp& proxy, bool announces)
    : receiver_(queue.receiver()),
      device_(queue.ctx().device),
      proxy_(proxy),
      receives_(receiver_, recv_cq, true) {
  ibv_qp_init_attr_ex real = attr;
  real.qp_context = &proxy;
  member_.cq = &recv_cq;
  member_.proxy = announces ? &proxy : nullptr;
  receiver_.join(member_, real);
  try {
    qp_ = device_.create_qp(real);
    receiver_.bind(member_, qp_.get());
    queue.ctx().events->add_proxy(qp_.get(), &proxy);
  } catch (const std::exception&) {
    qp_.reset();
    receiver_.leave(member_);
    throw;
  }
  attr.cap.max_send_wr = real.cap.max_send_wr;
  attr.cap.max_send_sge = real.cap.max_send_sge;
  attr.cap.max_inline_data = real.cap.max_inline_data;
}

StagedQp::~StagedQp() {
  // Only a lack of memory to raise an event throws here, and the member must go all the same.
  if (qp_) {
    attempt([this] { receiver_.pause(member_); });
    qp_.reset();
    attempt([this] { receiver_.reclaim(member_, true); });
  }
  receiver_.ctx().events->remove_proxy(member_.qp, &proxy_);
  attempt([this] { receiver_.leave(member_); });
}

// The step runs without the queue's lock: vendors lock the send CQ to clean it, and a thread that
// is polling that CQ may be posting to the queue.
template <typename Step>
void StagedQp::while_paused(Step step) {
  const Member::State state = receiver_.pause(member_);
  try {
    step();
  } catch (const std::exception&) {
    receiver_.resume(member_, state);
    throw;
  }
  opened_ = false;
  receiver_.reclaim(member_, !qp_);
}

void StagedQp::close() {
  while_paused([this] { destroy_or_keep(qp_); });
}

void StagedQp::modify(const ibv_qp_attr& attr, int mask) {
  const auto apply = [&] { check(device_.modify(qp_.get(), attr, mask)); };
  const ibv_qp_state state = (mask & IBV_QP_STATE) != 0 ? attr.qp_state : IBV_QPS_UNKNOWN;
  if (state == IBV_QPS_RESET) return while_paused(apply);

  // ionic's provider drops the completions that a queue pair has when it is moved to ERR.
  if (state == IBV_QPS_ERR) {
    const Guard guard(receiver_.polling().lock);
    receiver_.drain();
  }
  apply();
  // On iWARP, SQD starts the close of the connection.
  if (state == IBV_QPS_ERR || (state == IBV_QPS_SQD && device_.is_iwarp())) {
    opened_ = true;
    const Guard guard(receiver_.polling().lock);
    receiver_.monitor().note_error(member_);
  } else if (state != IBV_QPS_UNKNOWN && !opened_.exchange(true)) {
    try {
      receiver_.open(member_, ceiling_);
    } catch (const std::exception&) {
      while_paused([this] { check(device_.move_to(qp_.get(), IBV_QPS_RESET)); });
      throw;
    }
  }
}

void StagedQp::limit_depth(uint32_t ceiling) {
  if (ceiling_.exchange(ceiling) != ceiling && opened_) {
    receiver_.open(member_, ceiling);
  }
}

}  // namespace verbshim
