#include "emul/srq/member_qp.h"

namespace verbshim {

MemberQp::MemberQp(SharedQueue& srq, CompletionQueue& send_cq, CompletionQueue& recv_cq,
                   ibv_qp_init_attr_ex& attr)
    : QueuePair(srq.queue().ctx(), attr),
      sends_(srq.queue().receiver(), send_cq, false),
      staged_(srq.queue(), recv_cq, attr, proxy_.qp, true) {
  attr.cap.max_recv_wr = 0;
  attr.cap.max_recv_sge = 0;
  proxy_.qp.qp_num = staged_.get()->qp_num;
  proxy_.sends_through = staged_.get();
  // At full depth the peer finds no receive only when the SRQ is empty, as on hardware.
  if (attr.qp_type == IBV_QPT_RC && !always_full_depth(ctx_.device, ctx_.options)) {
    rnr_.emplace(ctx_.device.limits().node_guid, proxy_.qp.qp_num);
  }
}

void MemberQp::modify(ibv_qp_attr& attr, int mask) {
  const auto apply = [this](const ibv_qp_attr& changed, int changed_mask) {
    staged_.modify(changed, changed_mask);
  };
  if (!rnr_) return apply(attr, mask);
  RnrBehaviour peer = rnr_->modify(attr, mask, apply);
  // Soft-RoCE answers the packets behind a refused one with a sequence NAK, which fails a sender
  // that has no transport retry. Other devices need not, so a budget that was set still holds.
  if ((mask & IBV_QP_RETRY_CNT) != 0 && attr.retry_cnt == 0 && !ctx_.options.srq_budget) {
    peer = RnrBehaviour::gives_up;
  }
  if ((mask & IBV_QP_RNR_RETRY) != 0) staged_.set_rnr_behaviour(peer);
}

void MemberQp::close() {
  staged_.close();
  // A thread that has read one of its events may still be inside note_fatal().
  ctx_.events->retire(proxy_.qp);
}

void MemberQp::query(ibv_qp_attr& attr, int mask, ibv_qp_init_attr& init) {
  check(ctx_.device.query(real(), attr, mask, init));
  if (rnr_) rnr_->show(attr);
  describe(attr, init);
  for (ibv_qp_cap* cap : {&attr.cap, &init.cap}) {
    cap->max_recv_wr = 0;
    cap->max_recv_sge = 0;
  }
}

}  // namespace verbshim
