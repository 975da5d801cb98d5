#include "tools/standby.h"

#include "common/settings/values.h"
#include "tools/features.h"
#include "tools/installation.h"
#include "tools/verbs/connection_manager.h"

namespace verbshim::tools {
namespace {

const Device* device_named(const std::string& name, const std::vector<Device>& devices) {
  auto found = std::ranges::find(devices, name, &Device::name);
  if (found == devices.end()) {
    found = std::ranges::find(devices, settings::lower_case(name),
                              [](const Device& each) { return settings::lower_case(each.name); });
  }
  return found != devices.end() ? &*found : nullptr;
}

Advice no_such_device(const std::vector<Device>& devices) {
  std::string names;
  for (const Device& each : devices) names.append(names.empty() ? "" : ", ").append(each.name);
  return {"there is no such device", "Correct pool_standby. The devices are: " + names + "."};
}

Standby unusable(const Device& device, const std::string& name, const Advice& why) {
  return {
      name, "",
      Advice{"The standby " + name + " of " + device.name + " cannot work: " + why.problem + ".",
             why.remedy}};
}

// Nothing if the device has no address that the pool could use.
std::optional<Address> pool_address(const std::string& device, const Route& route) try {
  const Address address = cm_address(device, route);
  if (route.kind == "iWARP" && !address.is_ipv4()) return std::nullopt;
  return address;
} catch (const std::runtime_error&) {
  return std::nullopt;
}

// The address that programs on a RoCE device most likely use. Nothing if it has none now.
std::optional<Address> usual_address(const Device& device) try {
  return find_route(open_device(device.name).get(), {}).source;
} catch (const std::runtime_error&) {
  return std::nullopt;
}

// For a child process. Returns the address, or a problem and its remedy.
Words find_standby_address(const Device& device, const std::string& name) {
  emulate_only(nullptr);
  const Owned<ibv_context> context = open_device(name);
  Route route;
  try {
    route = find_route(context.get(), {});
  } catch (const std::system_error&) {
    return {"it has no usable GID", "Give its network interface an IP address."};
  } catch (const std::runtime_error&) {
    return {"it has no active port", "Bring its link up; rdma link shows the state."};
  }
  const std::string transport = transport_of(context.get(), route.address.port_num);
  if (transport != device.transport && device.transport != "unknown") {
    return {"it is " + transport + " and " + device.name + " is " + device.transport,
            "Name a device of the same transport in pool_standby."};
  }
  if (route.kind == "RoCE v1") {
    return {"it has no RoCE v2 GID",
            "Turn RoCE v2 on, and give its network interface an IP address."};
  }
  const std::optional<Address> address = pool_address(name, route);
  const char* give_one = "Give its network interface one.";
  if (!address)
    return {transport == "iWARP" ? "it has no IPv4 address" : "it has no IP address", give_one};
  const std::optional<Address> usual = transport == "RoCE" ? usual_address(device) : std::nullopt;
  if (usual && address->rank() < usual->rank()) {
    return {"it has no " + usual->kind() + " address, as " + device.name + " has", give_one};
  }
  return {address->text()};
}

Standby examine_standby(const Device& device, const Device& standby) {
  const ChildResult child = in_child([&] { return find_standby_address(device, standby.name); });
  if (!child.error.empty()) {
    return unusable(device, standby.name,
                    {"it cannot be opened (" + child.error + ")",
                     "See whether ibv_devinfo -d " + standby.name + " works for this user."});
  }
  if (child.answer.size() == 1) return {standby.name, child.answer[0], std::nullopt};
  return unusable(device, standby.name, {child.answer.at(0), child.answer.at(1)});
}

}  // namespace

std::vector<Standby> examine_standbys(const Device& device, const std::vector<std::string>& names) {
  std::vector<Standby> standbys;
  if (names.empty()) return standbys;
  const std::vector<Device> devices = survey("").devices;
  for (const std::string& name : names) {
    const Device* found = device_named(name, devices);
    if (found == nullptr) {
      standbys.push_back(unusable(device, name, no_such_device(devices)));
    } else if (found->name != device.name &&
               std::ranges::count(standbys, found->name, &Standby::name) == 0) {
      standbys.push_back(examine_standby(device, *found));
    }
  }
  return standbys;
}

std::vector<Advice> standby_problems(const Device& device, const std::vector<std::string>& names) {
  std::vector<Advice> problems;
  for (const Standby& standby : examine_standbys(device, names)) {
    if (standby.problem) problems.push_back(*standby.problem);
  }
  return problems;
}

}  // namespace verbshim::tools
