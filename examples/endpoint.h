// The set-up that the examples share. It is ordinary UD code: `rd = require` does the rest.
//
// Each example plays both ends in one process. Between processes, the receiver would pass on its
// GID and queue pair number, and for RDMA its memory's address and key, as any verbs program does.
//
//   VERBSHIM_RD=require ./rd_rdma_write DEVICE GID_INDEX
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

enum { QKEY = 0x11111111, GRH_SIZE = 40 };

struct endpoint {
  struct ibv_context* context;
  struct ibv_pd* pd;
  struct ibv_cq* cq;
  struct ibv_qp* qp;
  struct ibv_ah* route;  // To the other end, which here has the same GID.
  struct ibv_mr* mr;
  char* memory;
};

// Opens the device that the command line names, and makes a UD queue pair that can post
// `operations` (IBV_QP_EX_WITH_*), and `size` zeroed bytes. Peers get `remote_access`
// (IBV_ACCESS_REMOTE_*) to both.
struct endpoint open_endpoint(int argc, char** argv, uint64_t operations, size_t size,
                              unsigned remote_access);
void close_endpoint(const struct endpoint* endpoint);

// Waits for the next completion, which must be a success.
struct ibv_wc await_completion(const struct endpoint* endpoint);

// Ends the program unless `condition` holds.
void require(bool condition, const char* what);
