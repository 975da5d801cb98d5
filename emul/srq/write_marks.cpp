#include "emul/srq/write_marks.h"

#include "emul/srq/member.h"

namespace verbshim::write_marks {
namespace {

bool takes_a_mark(const Slot& slot) {
  return slot.chunk != nullptr && slot.size() >= sizeof(slot.mark) &&
         slot.member->type != IBV_QPT_UD;
}

}  // namespace

int post_recv(ibv_qp* qp, ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  for (const ibv_recv_wr* each = wr; each != nullptr; each = each->next) {
    Slot& slot = *reinterpret_cast<Slot*>(each->wr_id);
    if (!takes_a_mark(slot)) continue;
    // A new mark each time, so that no payload keeps matching. The factor only mixes the bits.
    slot.mark = (slot.mark + each->wr_id + 1) * 0x9e37'79b9'7f4a'7c15;
    memcpy(slot.data(), &slot.mark, sizeof(slot.mark));
  }
  return qp->context->ops.post_recv(qp, wr, bad_wr);
}

bool may_be_a_write(const Slot& slot, const ibv_wc& wc) {
  return (wc.wc_flags & IBV_WC_WITH_IMM) != 0 && slot.mark != 0 && takes_a_mark(slot) &&
         memcmp(slot.data(), &slot.mark, sizeof(slot.mark)) == 0;
}

int poll_cq(ibv_cq* cq, int count, ibv_wc* wc) {
  const int found = cq->context->ops.poll_cq(cq, count, wc);
  for (ibv_wc& each : std::span(wc, std::max(found, 0))) {
    if (each.status == IBV_WC_SUCCESS && each.byte_len >= sizeof(Slot::mark) &&
        may_be_a_write(*reinterpret_cast<const Slot*>(each.wr_id), each)) {
      each.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
    }
  }
  return found;
}

}  // namespace verbshim::write_marks
