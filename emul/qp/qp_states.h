#pragma once

#include <infiniband/verbs.h>

namespace verbshim {

inline constexpr unsigned kRemoteAccess =
    IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;

// For queue pairs with no real one to judge: applies ibv_modify_qp() to `current`, or throws
// EINVAL and changes nothing.
void apply_modification(ibv_qp_type type, uint8_t port_count, ibv_qp_attr& current,
                        const ibv_qp_attr& attr, int mask);

// The same for a modification that the device has accepted.
void record_modification(ibv_qp_attr& current, const ibv_qp_attr& attr, int mask);

}  // namespace verbshim
