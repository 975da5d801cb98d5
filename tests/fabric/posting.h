#pragma once

#include "tests/support/support.h"

namespace verbshim::test {

constexpr uint64_t kSendOps = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
constexpr uint64_t kRdmaOps = kSendOps | IBV_QP_EX_WITH_RDMA_WRITE |
                              IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ;
constexpr uint64_t kAllOps =
    kRdmaOps | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;

struct Operands {
  uint64_t compare_add = 0;
  uint64_t swap = 0;
};

// Posts through ibv_qp_ex, to a UD address if `send` has one and otherwise to an XRC SRQ.
void post_extended(ibv_qp* qp, const Send& send, const Operands& operands, uint32_t srq_number = 0);
// Posts to an XRC SRQ through ibv_post_send, and returns its result.
int try_post_xrc(ibv_qp* qp, const Send& send, const Operands& operands, uint32_t srq_number);

// A request that reads, writes or updates the start of `remote`.
Send remote_access(uint64_t id, ibv_wr_opcode opcode, const ibv_sge& local, const Buffer& remote);

// The first eight bytes, as an atomic operation sees them.
uint64_t first_word(const Buffer& buffer);

}  // namespace verbshim::test
