#pragma once

#include "emul/device/rdma_cm.h"

// What connecting takes on InfiniBand alone. The calls sleep, and throw on a local failure.
namespace verbshim {

struct GidLookup {
  enum class Result : uint8_t { found, nobody_listens, no_answer };

  Result result;
  Ip gid;
};

// The subnet administrator finds paths between GIDs, and only root may ask it anything else. So the
// pool behind a LID is asked for its GID, by a service ID resolution request (SIDR) to `port`.
GidLookup look_up_gid(const Device& device, const Path& path, uint16_t port);
// Answers such a request, which has come to a listener in the UDP port space.
void tell_gid(CmId& request);

// The kernel answers a request from another subnet through the router that brought it, which need
// not forward that way. This asks for this end's own path. Returns nothing within one subnet, or if
// there is no answer.
std::optional<ibv_sa_path_rec> find_return_path(const Device& device, const Route& route);

}  // namespace verbshim
