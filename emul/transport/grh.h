#pragma once

#include "emul/srq/receive_queue.h"

namespace verbshim {

// The 40 bytes in front of a datagram from `route.remote`, as ibv_create_ah_from_wc() reads them.
std::array<std::byte, kGrhBytes> incoming_grh(const Device& device, const Route& route,
                                              uint8_t port);

}  // namespace verbshim
