// Writes into a peer's memory. The request names its peer as a datagram does.

#include <stdio.h>
#include <string.h>

#include "endpoint.h"

static const char kText[] = "written from afar";

int main(int argc, char** argv) {
  const struct endpoint writer = open_endpoint(argc, argv, IBV_QP_EX_WITH_RDMA_WRITE, 64, 0);
  const struct endpoint owner = open_endpoint(argc, argv, 0, 64, IBV_ACCESS_REMOTE_WRITE);
  memcpy(writer.memory, kText, sizeof kText);

  struct ibv_qp_ex* qp = ibv_qp_to_qp_ex(writer.qp);
  ibv_wr_start(qp);
  qp->wr_flags = IBV_SEND_SIGNALED;
  ibv_wr_rdma_write(qp, owner.mr->rkey, (uintptr_t)owner.memory);
  ibv_wr_set_ud_addr(qp, writer.route, owner.qp->qp_num, QKEY);
  ibv_wr_set_sge(qp, writer.mr->lkey, (uintptr_t)writer.memory, sizeof kText);
  require(ibv_wr_complete(qp) == 0, "posting the write");

  await_completion(&writer);
  require(strcmp(owner.memory, kText) == 0, "comparing the data");
  printf("the owner's memory holds \"%s\"\n", owner.memory);

  close_endpoint(&writer);
  close_endpoint(&owner);
  return 0;
}
