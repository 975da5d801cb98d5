#pragma once

#include "common/counters.h"
#include "common/options.h"
#include "emul/context/async_events.h"
#include "emul/context/regions.h"
#include "emul/device/capabilities.h"

namespace verbshim {

// What the engines of one context share.
struct DeviceContext {
  DeviceContext(ibv_context* context, const DeviceOps& vendor, Options settings,
                CounterStore& store)
      : device(context, vendor), options(std::move(settings)), counters(store) {}

  Device device;
  Capabilities capabilities{device};
  const Options options;
  CounterStore& counters;
  PollContexts poll_contexts;
  Regions regions{poll_contexts};
  std::shared_ptr<AsyncEvents> events;  // Shared with threads that are waiting for one.
};

}  // namespace verbshim
