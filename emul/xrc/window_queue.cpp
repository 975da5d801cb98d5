#include "emul/xrc/window_queue.h"

namespace verbshim {

WindowQueue::WindowQueue(Pool& pool, TxEndpoint& sender, uint32_t depth)
    : pool_(pool), sender_(sender), requests_(depth), cq_(pool.claim_cq(1)) {
  try {
    ibv_cq* cq = pool.internal_cqs()[cq_].cq.get();
    {
      const Unlocked unlocked(pool.lock());
      const NoCancel no_cancel;
      loopback_.emplace(pool.ctx().device, sender.pd, cq, cq);
    }
    pool.local_queues[loopback_->sender()->qp_num] = [this](const ibv_wc& wc) {
      on_completion(wc);
    };
  } catch (const std::exception&) {
    close();
    throw;
  }
}

void WindowQueue::close() noexcept {
  if (loopback_) pool_.local_queues.erase(loopback_->sender()->qp_num);
  {
    const Unlocked unlocked(pool_.lock());
    loopback_.reset();
  }
  ++pool_.internal_cqs()[cq_].room;
}

void WindowQueue::add(const ibv_send_wr& wr) {
  Request request{};
  request.wr.wr_id = make_wr_id(0, WorkKind::local);
  request.wr.opcode = wr.opcode;
  request.wr.send_flags = IBV_SEND_SIGNALED;
  request.wr.invalidate_rkey = wr.invalidate_rkey;
  if (wr.opcode == IBV_WR_BIND_MW) {
    request.wr.bind_mw = wr.bind_mw;
    request.window = *wr.bind_mw.mw;
    if (wr.bind_mw.bind_info.mr != nullptr) request.region = *wr.bind_mw.bind_info.mr;
  }
  requests_.push_back(request);
}

void WindowQueue::start(SendWqe& wqe) {
  Request& request = requests_.front();
  request.wr.bind_mw.mw = &request.window;
  request.wr.bind_mw.bind_info.mr = &request.region;
  ibv_send_wr* bad = nullptr;
  if (pool_.ctx().device.ops.post_send(loopback_->sender(), &request.wr, &bad) == 0) {
    running_ = &wqe;
    return;
  }
  pool_.transport().scheduler.complete(
      sender_.order, wqe, wqe.opcode == IBV_WR_BIND_MW ? IBV_WC_MW_BIND_ERR : IBV_WC_LOC_QP_OP_ERR);
}

void WindowQueue::flush() {
  running_ = nullptr;
  requests_.clear();
}

void WindowQueue::on_completion(const ibv_wc& wc) {
  if (running_ == nullptr) return;
  requests_.pop_front();
  pool_.transport().scheduler.complete(sender_.order, *std::exchange(running_, nullptr), wc.status);
}

}  // namespace verbshim
