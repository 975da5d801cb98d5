// One datagram of 1 MiB, where plain UD stops at the MTU. The calls are those of any UD send.

#include <stdio.h>
#include <string.h>

#include "endpoint.h"

enum { SIZE = 1 << 20 };

int main(int argc, char** argv) {
  const struct endpoint sender = open_endpoint(argc, argv, 0, SIZE, 0);
  const struct endpoint receiver = open_endpoint(argc, argv, 0, GRH_SIZE + SIZE, 0);
  for (int i = 0; i < SIZE; ++i) sender.memory[i] = (char)(i % 251);

  struct ibv_sge room = {(uintptr_t)receiver.memory, GRH_SIZE + SIZE, receiver.mr->lkey};
  struct ibv_recv_wr receive = {.sg_list = &room, .num_sge = 1};
  struct ibv_recv_wr* bad_receive = NULL;
  require(ibv_post_recv(receiver.qp, &receive, &bad_receive) == 0, "posting the receive");

  struct ibv_sge data = {(uintptr_t)sender.memory, SIZE, sender.mr->lkey};
  struct ibv_send_wr send = {.sg_list = &data,
                             .num_sge = 1,
                             .opcode = IBV_WR_SEND,
                             .send_flags = IBV_SEND_SIGNALED,
                             .wr.ud = {sender.route, receiver.qp->qp_num, QKEY}};
  struct ibv_send_wr* bad_send = NULL;
  require(ibv_post_send(sender.qp, &send, &bad_send) == 0, "posting the send");

  await_completion(&sender);
  const struct ibv_wc arrival = await_completion(&receiver);
  require(arrival.byte_len == GRH_SIZE + SIZE, "comparing the length");
  require(memcmp(receiver.memory + GRH_SIZE, sender.memory, SIZE) == 0, "comparing the data");
  printf("received %u bytes from queue pair %u\n", arrival.byte_len - GRH_SIZE, arrival.src_qp);

  close_endpoint(&sender);
  close_endpoint(&receiver);
  return 0;
}
