#pragma once

#include "common/counters.h"
#include "common/options.h"
#include "emul/context/async_events.h"
#include "emul/context/regions.h"
#include "emul/device/capabilities.h"

namespace verbshim {

// Owns what the engines of one open device share. Each member is constant or has its own lock.
struct DeviceContext {
  DeviceContext(ibv_context* context, const DeviceOps& vendor, Options settings)
      : device(context, vendor), options(std::move(settings)) {}

  Device device;
  Capabilities capabilities{device};
  const Options options;
  PollContexts poll_contexts;
  Regions regions{poll_contexts};
  std::shared_ptr<AsyncEvents> events;  // Shared with threads that are waiting for one.
};

}  // namespace verbshim
