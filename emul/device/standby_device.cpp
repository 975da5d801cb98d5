#include "emul/device/standby_device.h"

#include <strings.h>

#include <span>

namespace verbshim {
namespace {

thread_local DeviceOps* collected_ops = nullptr;

ibv_context* open_unhooked(ibv_device* device, DeviceOps& vendor) {
  collected_ops = &vendor;
  const ScopeExit done([] { collected_ops = nullptr; });
  return check(ibv_open_device(device));
}

ibv_device* find_named(std::span<ibv_device*> devices, const std::string& name) {
  for (const auto compare : {strcmp, strcasecmp}) {
    for (ibv_device* device : devices) {
      if (compare(device->name, name.c_str()) == 0) return device;
    }
  }
  return nullptr;
}

std::string names_of(std::span<ibv_device*> devices) {
  std::string names;
  for (const ibv_device* device : devices) names.append(names.empty() ? "" : ", ") += device->name;
  return names;
}

}  // namespace

DeviceOps* StandbyDevice::ops_being_collected() { return collected_ops; }

StandbyDevice::StandbyDevice(ibv_device* device)
    : context_(open_unhooked(device, vendor_), {ibv_close_device}),
      device_(context_.get(), vendor_) {
  device_.query();
  addresses_ = own_routes(device_);
}

std::unique_ptr<StandbyDevice> StandbyDevice::open(const Device& own, const std::string& name) {
  const auto refuse = [&](const std::string& why) {
    log(LogLevel::warn, "%s: pool_standby cannot use '%s': %s", own.name(), name.c_str(),
        why.c_str());
    return nullptr;
  };
  try {
    int count = 0;
    const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(
        check(ibv_get_device_list(&count)), ibv_free_device_list);
    const std::span devices(list.get(), count);
    ibv_device* found = find_named(devices, name);
    if (found == nullptr) return refuse("there is no such device, only " + names_of(devices));
    if (strcmp(found->name, own.name()) == 0) return nullptr;
    auto standby = std::make_unique<StandbyDevice>(found);
    if (standby->device_.is_iwarp() != own.is_iwarp() ||
        is_infiniband(standby->device_) != is_infiniband(own)) {
      return refuse("the two have different transports");
    }
    if (standby->addresses_.empty()) return refuse("it has no address");
    return standby;
  } catch (const std::exception& error) {
    return refuse(error.what());
  }
}

}  // namespace verbshim
