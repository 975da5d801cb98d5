#pragma once

#include "emul/device/address.h"

namespace verbshim {

// Owns a context that the plugin has opened for itself, on a device other than the program's. The
// hooks leave it alone. Nothing in it changes once it is open, so it needs no lock.
class StandbyDevice : NonCopyable {
 public:
  // Returns null if the name is that of `own`, or if the device cannot stand in for `own`. A
  // warning then says why.
  static std::unique_ptr<StandbyDevice> open(const Device& own, const std::string& name);
  // While this thread opens a standby: the table that is to get the vendor's verbs. Otherwise null.
  static DeviceOps* ops_being_collected();

  explicit StandbyDevice(ibv_device* device);

  [[nodiscard]] const Device& device() const { return device_; }
  // From each of its addresses to itself.
  [[nodiscard]] const std::vector<Route>& addresses() const { return addresses_; }

 private:
  DeviceOps vendor_ = DeviceOps::unsupported();
  Owned<ibv_context> context_;
  Device device_;
  std::vector<Route> addresses_;
};

}  // namespace verbshim
