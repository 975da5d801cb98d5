#pragma once

#include "emul/qp/queue_pair.h"
#include "hooks/hooks.h"

namespace verbshim {

// These throw EOPNOTSUPP if the program asks for an operation that the pool cannot carry, or that
// the device's ibv_post_send() does not have.
void check_pooled_send_ops(const Device& device, const ibv_qp_init_attr_ex& attr);
void check_direct_send_ops(const Device& device, const ibv_qp_init_attr_ex& attr);

// These make ibv_qp_to_qp_ex() accept the proxy. Its ibv_wr_*() calls then go to its owner's
// post_all(), to ibv_post_send(), or to the vendor's own on the real queue pair.
void add_pooled_builders(const Platform& platform, QpProxy& proxy, const ibv_qp_init_attr_ex& attr);
void add_direct_builders(const Platform& platform, const DeviceOps& vendor, QpProxy& proxy,
                         const ibv_qp_cap& cap);
void pass_builders_on(const Platform& platform, QpProxy& proxy);

}  // namespace verbshim
