#pragma once

#include <memory>

#include "emul/async_events.h"
#include "emul/capabilities.h"
#include "emul/counters.h"
#include "emul/device.h"
#include "emul/gate.h"
#include "emul/options.h"
#include "emul/regions.h"

namespace verbshim {

// What the engines of one context share.
struct Host {
  Host(ibv_context* context, const DeviceOps& vendor, Options settings, CounterStore& store)
      : device(context, vendor), options(std::move(settings)), counters(store) {}

  Device device;
  Capabilities capabilities{device};
  const Options options;
  CounterStore& counters;
  Gates gates;
  Regions regions{gates};
  std::shared_ptr<AsyncEvents> events;  // Shared with threads that are waiting for one.
};

}  // namespace verbshim
