// Draws tickets from a counter in a peer's memory, with fetch-and-add.
//
// An atomic operation is never repeated. If one completes in error, it may or may not have run.

#include <inttypes.h>
#include <stdio.h>

#include "endpoint.h"

int main(int argc, char** argv) {
  const size_t size = sizeof(uint64_t);
  const struct endpoint client =
      open_endpoint(argc, argv, IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD, size, 0);
  const struct endpoint owner = open_endpoint(argc, argv, 0, size, IBV_ACCESS_REMOTE_ATOMIC);
  const uint64_t* ticket = (const uint64_t*)client.memory;

  struct ibv_qp_ex* qp = ibv_qp_to_qp_ex(client.qp);
  for (uint64_t expected = 0; expected < 3; ++expected) {
    ibv_wr_start(qp);
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_atomic_fetch_add(qp, owner.mr->rkey, (uintptr_t)owner.memory, 1);
    ibv_wr_set_ud_addr(qp, client.route, owner.qp->qp_num, QKEY);
    ibv_wr_set_sge(qp, client.mr->lkey, (uintptr_t)ticket, size);
    require(ibv_wr_complete(qp) == 0, "posting the addition");

    await_completion(&client);
    require(*ticket == expected, "comparing the ticket");
    printf("drew ticket %" PRIu64 "\n", *ticket);
  }

  close_endpoint(&client);
  close_endpoint(&owner);
  return 0;
}
