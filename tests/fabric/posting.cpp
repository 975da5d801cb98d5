#include "tests/fabric/posting.h"

#include <cstring>

namespace verbshim::test {
namespace {

void begin_operation(ibv_qp_ex* qp, const Send& send, const Operands& operands) {
  switch (send.opcode) {
    case IBV_WR_SEND:
      return ibv_wr_send(qp);
    case IBV_WR_SEND_WITH_IMM:
      return ibv_wr_send_imm(qp, send.immediate);
    case IBV_WR_RDMA_WRITE:
      return ibv_wr_rdma_write(qp, send.rkey, send.remote_address);
    case IBV_WR_RDMA_WRITE_WITH_IMM:
      return ibv_wr_rdma_write_imm(qp, send.rkey, send.remote_address, send.immediate);
    case IBV_WR_RDMA_READ:
      return ibv_wr_rdma_read(qp, send.rkey, send.remote_address);
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
      return ibv_wr_atomic_fetch_add(qp, send.rkey, send.remote_address, operands.compare_add);
    case IBV_WR_ATOMIC_CMP_AND_SWP:
      return ibv_wr_atomic_cmp_swp(qp, send.rkey, send.remote_address, operands.compare_add,
                                   operands.swap);
    default:
      throw_error(EINVAL, "an opcode that these tests do not post");
  }
}

}  // namespace

void post_extended(ibv_qp* qp, const Send& send, const Operands& operands, uint32_t srq_number) {
  ibv_qp_ex* extended = check(ibv_qp_to_qp_ex(qp), "ibv_qp_to_qp_ex");
  ibv_wr_start(extended);
  extended->wr_id = send.id;
  extended->wr_flags = send.flags;
  begin_operation(extended, send, operands);
  if (send.ah != nullptr) {
    ibv_wr_set_ud_addr(extended, send.ah, send.qpn, send.qkey);
  } else {
    ibv_wr_set_xrc_srqn(extended, srq_number);
  }
  ibv_wr_set_sge_list(extended, send.sge.length != 0 ? 1 : 0, &send.sge);
  check(ibv_wr_complete(extended), "ibv_wr_complete");
}

int try_post_xrc(ibv_qp* qp, const Send& send, const Operands& operands, uint32_t srq_number) {
  ibv_sge local = send.sge;
  ibv_send_wr wr{};
  wr.qp_type.xrc.remote_srqn = srq_number;
  if (send.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || send.opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
    wr.wr.atomic = {send.remote_address, operands.compare_add, operands.swap, send.rkey};
  } else {
    wr.wr.rdma = {send.remote_address, send.rkey};
  }
  wr.opcode = send.opcode;
  wr.imm_data = send.immediate;
  wr.wr_id = send.id;
  wr.send_flags = send.flags;
  wr.num_sge = local.length != 0 ? 1 : 0;
  wr.sg_list = &local;
  ibv_send_wr* refused = nullptr;
  return ibv_post_send(qp, &wr, &refused);
}

Send remote_access(uint64_t id, ibv_wr_opcode opcode, const ibv_sge& local, const Buffer& remote) {
  return {.id = id,
          .sge = local,
          .opcode = opcode,
          .remote_address = remote.address(),
          .rkey = remote.rkey()};
}

uint64_t first_word(const Buffer& buffer) {
  uint64_t word = 0;
  std::memcpy(&word, buffer.data(), sizeof word);
  return word;
}

}  // namespace verbshim::test
