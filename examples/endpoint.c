#include "endpoint.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PORT = 1 };

void require(bool condition, const char* what) {
  if (condition) return;
  fprintf(stderr, "failed: %s\n", what);
  exit(EXIT_FAILURE);
}

static struct ibv_context* open_device(const char* name) {
  struct ibv_device** devices = ibv_get_device_list(NULL);
  require(devices != NULL, "listing devices");
  struct ibv_device** device = devices;
  while (*device != NULL && strcmp(ibv_get_device_name(*device), name) != 0) ++device;
  require(*device != NULL, "finding the device (ibv_devices lists them)");
  struct ibv_context* context = ibv_open_device(*device);
  require(context != NULL, "opening the device");
  ibv_free_device_list(devices);
  return context;
}

static void make_ready(struct ibv_qp* qp, unsigned remote_access) {
  // Access flags are how a reliable datagram queue pair consents to RDMA. Plain UD has none.
  struct ibv_qp_attr attr = {
      .qp_state = IBV_QPS_INIT, .port_num = PORT, .qkey = QKEY, .qp_access_flags = remote_access};
  const int init =
      IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY | IBV_QP_ACCESS_FLAGS;
  require(ibv_modify_qp(qp, &attr, init) == 0, "moving to INIT (is VERBSHIM_RD=require set?)");
  attr.qp_state = IBV_QPS_RTR;
  require(ibv_modify_qp(qp, &attr, IBV_QP_STATE) == 0, "moving to RTR");
  attr.qp_state = IBV_QPS_RTS;
  require(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN) == 0, "moving to RTS");
}

static struct ibv_ah* route_to_own_gid(struct ibv_pd* pd, const char* gid_index) {
  char* end = NULL;
  const unsigned long index = strtoul(gid_index, &end, 10);
  require(end != gid_index && *end == '\0' && index <= UINT8_MAX, "reading GID_INDEX (0 to 255)");
  struct ibv_ah_attr attr = {
      .is_global = 1, .port_num = PORT, .grh = {.sgid_index = index, .hop_limit = 64}};
  require(ibv_query_gid(pd->context, PORT, (int)index, &attr.grh.dgid) == 0, "reading the GID");
  struct ibv_ah* route = ibv_create_ah(pd, &attr);
  require(route != NULL, "creating an address handle");
  return route;
}

struct endpoint open_endpoint(int argc, char** argv, uint64_t operations, size_t size,
                              unsigned remote_access) {
  if (argc != 3) {
    fprintf(stderr, "usage: VERBSHIM_RD=require %s DEVICE GID_INDEX\n", argv[0]);
    exit(2);
  }
  struct endpoint self = {.context = open_device(argv[1]), .memory = calloc(1, size)};
  self.pd = ibv_alloc_pd(self.context);
  self.cq = ibv_create_cq(self.context, 8, NULL, NULL, 0);
  require(self.memory != NULL && self.pd != NULL && self.cq != NULL, "allocating");
  self.mr = ibv_reg_mr(self.pd, self.memory, size, IBV_ACCESS_LOCAL_WRITE | remote_access);
  require(self.mr != NULL, "registering memory (see ulimit -l)");

  struct ibv_qp_init_attr_ex init = {
      .qp_type = IBV_QPT_UD,
      .send_cq = self.cq,
      .recv_cq = self.cq,
      .cap = {.max_send_wr = 4, .max_recv_wr = 4, .max_send_sge = 1, .max_recv_sge = 1},
      .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
      .pd = self.pd,
      .send_ops_flags = IBV_QP_EX_WITH_SEND | operations};
  self.qp = ibv_create_qp_ex(self.context, &init);
  require(self.qp != NULL, "creating the queue pair (is VERBSHIM_RD=require set?)");
  make_ready(self.qp, remote_access);
  self.route = route_to_own_gid(self.pd, argv[2]);
  return self;
}

void close_endpoint(const struct endpoint* endpoint) {
  ibv_destroy_qp(endpoint->qp);
  ibv_destroy_ah(endpoint->route);
  ibv_dereg_mr(endpoint->mr);
  ibv_destroy_cq(endpoint->cq);
  ibv_dealloc_pd(endpoint->pd);
  ibv_close_device(endpoint->context);
  free(endpoint->memory);
}

struct ibv_wc await_completion(const struct endpoint* endpoint) {
  struct ibv_wc wc;
  int count = 0;
  while ((count = ibv_poll_cq(endpoint->cq, 1, &wc)) == 0) sched_yield();
  require(count == 1, "polling");
  require(wc.status == IBV_WC_SUCCESS, ibv_wc_status_str(wc.status));
  return wc;
}
