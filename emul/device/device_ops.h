#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

namespace verbshim {

// The head of ibv_mr_init_attr, which the headers of older releases lack.
struct MrInitAttr {
  static constexpr uint64_t kHasIova = 1 << 0;
  static constexpr uint64_t kHasAddress = 1 << 1;
  static constexpr uint64_t kHasFd = 1 << 2;
  static constexpr uint64_t kHasFdOffset = 1 << 3;

  size_t length;
  int access;
  uint64_t comp_mask;
  uint64_t iova;
  void* addr;
  int fd;
  uint64_t fd_offset;
};

// The verbs that the plugin calls or replaces: X(name, result, parameters).
// clang-format off
#define VERBSHIM_OPS(X)                                                                      \
  X(alloc_null_mr, ibv_mr*, (ibv_pd*))                                                       \
  X(alloc_pd, ibv_pd*, (ibv_context*))                                                       \
  X(async_event, void, (ibv_context*, ibv_async_event*))                                     \
  X(attach_mcast, int, (ibv_qp*, const ibv_gid*, uint16_t))                                  \
  X(bind_mw, int, (ibv_qp*, ibv_mw*, ibv_mw_bind*))                                          \
  X(close_xrcd, int, (ibv_xrcd*))                                                            \
  X(cq_event, void, (ibv_cq*))                                                               \
  X(create_ah, ibv_ah*, (ibv_pd*, ibv_ah_attr*))                                             \
  X(create_cq, ibv_cq*, (ibv_context*, int, ibv_comp_channel*, int))                         \
  X(create_cq_ex, ibv_cq_ex*, (ibv_context*, ibv_cq_init_attr_ex*))                          \
  X(create_flow, ibv_flow*, (ibv_qp*, ibv_flow_attr*))                                       \
  X(create_qp, ibv_qp*, (ibv_pd*, ibv_qp_init_attr*))                                        \
  X(create_qp_ex, ibv_qp*, (ibv_context*, ibv_qp_init_attr_ex*))                             \
  X(create_srq, ibv_srq*, (ibv_pd*, ibv_srq_init_attr*))                                     \
  X(create_srq_ex, ibv_srq*, (ibv_context*, ibv_srq_init_attr_ex*))                          \
  X(create_wq, ibv_wq*, (ibv_context*, ibv_wq_init_attr*))                                   \
  X(dealloc_pd, int, (ibv_pd*))                                                              \
  X(dereg_mr, int, (ibv_mr*))                                                                \
  X(destroy_ah, int, (ibv_ah*))                                                              \
  X(destroy_cq, int, (ibv_cq*))                                                              \
  X(destroy_qp, int, (ibv_qp*))                                                              \
  X(destroy_srq, int, (ibv_srq*))                                                            \
  X(detach_mcast, int, (ibv_qp*, const ibv_gid*, uint16_t))                                  \
  X(free_context, void, (ibv_context*))                                                      \
  X(get_srq_num, int, (ibv_srq*, uint32_t*))                                                 \
  X(import_mr, ibv_mr*, (ibv_pd*, uint32_t))                                                 \
  X(modify_cq, int, (ibv_cq*, ibv_modify_cq_attr*))                                          \
  X(modify_qp, int, (ibv_qp*, ibv_qp_attr*, int))                                            \
  X(modify_qp_rate_limit, int, (ibv_qp*, ibv_qp_rate_limit_attr*))                           \
  X(modify_srq, int, (ibv_srq*, ibv_srq_attr*, int))                                         \
  X(open_qp, ibv_qp*, (ibv_context*, ibv_qp_open_attr*))                                     \
  X(open_xrcd, ibv_xrcd*, (ibv_context*, ibv_xrcd_init_attr*))                               \
  X(poll_cq, int, (ibv_cq*, int, ibv_wc*))                                                   \
  X(post_recv, int, (ibv_qp*, ibv_recv_wr*, ibv_recv_wr**))                                  \
  X(post_send, int, (ibv_qp*, ibv_send_wr*, ibv_send_wr**))                                  \
  X(post_srq_ops, int, (ibv_srq*, ibv_ops_wr*, ibv_ops_wr**))                                \
  X(post_srq_recv, int, (ibv_srq*, ibv_recv_wr*, ibv_recv_wr**))                             \
  X(qp_attach_comp_cntr, int, (ibv_qp*, void*, void*))                                       \
  X(query_device_ex, int,                                                                    \
    (ibv_context*, const ibv_query_device_ex_input*, ibv_device_attr_ex*, size_t))           \
  X(query_ece, int, (ibv_qp*, ibv_ece*))                                                     \
  X(query_qp, int, (ibv_qp*, ibv_qp_attr*, int, ibv_qp_init_attr*))                          \
  X(query_qp_data_in_order, int, (ibv_qp*, ibv_wr_opcode, uint32_t))                         \
  X(query_srq, int, (ibv_srq*, ibv_srq_attr*))                                               \
  X(reg_dm_mr, ibv_mr*, (ibv_pd*, ibv_dm*, uint64_t, size_t, unsigned))                      \
  X(reg_dmabuf_mr, ibv_mr*, (ibv_pd*, uint64_t, size_t, uint64_t, int, int))                 \
  X(reg_mr, ibv_mr*, (ibv_pd*, void*, size_t, uint64_t, int))                                \
  X(reg_mr_ex, ibv_mr*, (ibv_pd*, MrInitAttr*))                                              \
  X(req_notify_cq, int, (ibv_cq*, int))                                                      \
  X(rereg_mr, int, (ibv_mr*, int, ibv_pd*, void*, size_t, int))                              \
  X(resize_cq, int, (ibv_cq*, int))                                                          \
  X(set_ece, int, (ibv_qp*, ibv_ece*))                                                       \
  X(unimport_mr, void, (ibv_mr*))
// clang-format on

// The engines' only way to the device: the vendor's own entry points.
struct DeviceOps {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments are parts of a declaration.
#define VERBSHIM_DECLARE_OP(name, result, parameters) result(*name) parameters = nullptr;
  VERBSHIM_OPS(VERBSHIM_DECLARE_OP)
#undef VERBSHIM_DECLARE_OP

  // A table in which each verb fails, as libibverbs' own defaults do.
  static DeviceOps unsupported();
  // Takes the verbs that `vendor` has.
  void adopt(const DeviceOps& vendor);
};

}  // namespace verbshim
