#pragma once

#include "emul/context/memory_mirror.h"
#include "emul/device/standby_device.h"
#include "emul/progress/event_channel.h"

namespace verbshim {

// Owns what a pool keeps on one of the devices of pool_standby. Queues and pinned memory come only
// with a connection there. The pool's lock guards the mirror, and the rest is constant.
struct Standby {
  Standby(std::unique_ptr<StandbyDevice> opened, const Regions& regions, Reactor& reactor)
      : context(std::move(opened)),
        pd(device.alloc_pd()),
        channel(device, reactor),
        mirror(device, regions) {}

  const std::unique_ptr<StandbyDevice> context;
  const Device& device = context->device();
  const Owned<ibv_pd> pd;  // Of the shared connections.
  EventChannel channel;
  MemoryMirror mirror;
};

}  // namespace verbshim
