#pragma once

#include "emul/srq/bounce_pool.h"

// irdma's provider in rdma-core 44 reports an RDMA write with immediate data as a received send, so
// a staged buffer would be copied that nothing has written. On such a provider each buffer gets a
// mark before it is posted, which a send overwrites and a write leaves.
namespace verbshim::write_marks {

// These stand in for the vendor's verbs on members and internal CQs.
int post_recv(ibv_qp* qp, ibv_recv_wr* wr, ibv_recv_wr** bad_wr);
int poll_cq(ibv_cq* cq, int count, ibv_wc* wc);

// poll_cq() leaves a message that is shorter than the mark a send, since one can match by chance.
bool may_be_a_write(const Slot& slot, const ibv_wc& wc);

}  // namespace verbshim::write_marks
