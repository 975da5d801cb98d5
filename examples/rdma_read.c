// Reads a peer's memory. The peer posts nothing and need not poll.

#include <stdio.h>
#include <string.h>

#include "endpoint.h"

static const char kText[] = "read from afar";

int main(int argc, char** argv) {
  const struct endpoint reader = open_endpoint(argc, argv, IBV_QP_EX_WITH_RDMA_READ, 64, 0);
  const struct endpoint owner = open_endpoint(argc, argv, 0, 64, IBV_ACCESS_REMOTE_READ);
  memcpy(owner.memory, kText, sizeof kText);

  struct ibv_qp_ex* qp = ibv_qp_to_qp_ex(reader.qp);
  ibv_wr_start(qp);
  qp->wr_flags = IBV_SEND_SIGNALED;
  ibv_wr_rdma_read(qp, owner.mr->rkey, (uintptr_t)owner.memory);
  ibv_wr_set_ud_addr(qp, reader.route, owner.qp->qp_num, QKEY);
  ibv_wr_set_sge(qp, reader.mr->lkey, (uintptr_t)reader.memory, sizeof kText);
  require(ibv_wr_complete(qp) == 0, "posting the read");

  await_completion(&reader);
  require(strcmp(reader.memory, kText) == 0, "comparing the data");
  printf("the reader got \"%s\"\n", reader.memory);

  close_endpoint(&reader);
  close_endpoint(&owner);
  return 0;
}
