#pragma once

#include "emul/queue_pair.h"
#include "hooks/hooks.h"

namespace verbshim {

// Makes ibv_qp_to_qp_ex() accept the proxy, and gives it the ibv_wr_* entry points.
void make_extended(const Platform& platform, QpProxy& proxy, const ibv_qp_cap& cap);

}  // namespace verbshim
