#include "emul/srq/member_qp.h"

namespace verbshim {

MemberQp::MemberQp(SharedQueue& srq, CompletionQueue& send_cq, CompletionQueue& recv_cq,
                   ibv_qp_init_attr_ex& attr)
    : QueuePair(srq.queue().host(), attr),
      srq_(srq),
      sends_(srq.queue(), send_cq, false),
      staged_(srq.queue(), recv_cq, attr, proxy_.qp, true) {
  attr.cap.max_recv_wr = 0;
  attr.cap.max_recv_sge = 0;
  proxy_.qp.qp_num = staged_.get()->qp_num;
  proxy_.sends_through = staged_.get();
}

void MemberQp::close() {
  staged_.close();
  // A thread that has read one of its events may still be inside note_fatal().
  host_.events->retire(proxy_.qp);
}

void MemberQp::query(ibv_qp_attr& attr, int mask, ibv_qp_init_attr& init) {
  check(host_.device.ops.query_qp(real(), &attr, mask, &init));
  describe(init);
  for (ibv_qp_cap* cap : {&attr.cap, &init.cap}) {
    cap->max_recv_wr = 0;
    cap->max_recv_sge = 0;
  }
}

}  // namespace verbshim
