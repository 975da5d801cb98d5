#include "tools/hosts/host.h"

#include "common/settings/resolve.h"
#include "tools/features.h"
#include "tools/installation.h"
#include "tools/machine.h"
#include "tools/standby.h"
#include "tools/verbs/connection_manager.h"

namespace verbshim::tools {
namespace {

// For a child process. take_port() reads the answer.
Words examine_port(const PortChoice& choice, const Address& preferred) {
  emulate_only(nullptr);
  const Owned<ibv_context> context = open_device(choice.device);
  const Route route = find_route(context.get(), choice, preferred);
  const Address address = route.kind == "iWARP" ? cm_address(choice.device, route) : route.source;
  ibv_device_attr limits{};
  must(ibv_query_device(context.get(), &limits), "ibv_query_device");
  using std::to_string;
  return {address.text(),
          route.kind,
          route.description,
          to_string(route.address.dlid),
          to_string(route.mtu),
          to_string(route.address.port_num),
          to_string(route.address.grh.sgid_index),
          to_string(limits.max_srq)};
}

void take_port(const Device& device, const Words& answer, PortChoice& choice, Host& host) {
  const auto number = [&](size_t index) { return std::stoi(answer.at(index)); };
  host.device = device;
  host.port = {Address::parse(answer.at(0)).value(), static_cast<uint16_t>(number(3)),
               static_cast<ibv_mtu>(number(4))};
  host.address_kind = answer.at(1);
  host.port_description = answer.at(2);
  choice = {device.name, number(5), number(6)};
  host.has_srq = number(7) > 0;
}

void choose_port(const std::vector<Device>& devices, const Address& preferred, PortChoice& choice,
                 Host& host) {
  const PortChoice asked = choice;
  std::vector<Advice> problems;
  for (const Device& device : devices) {
    const ChildResult child = in_child([&] {
      return examine_port({device.name, asked.port, asked.gid_index}, preferred);
    });
    if (!child.error.empty()) {
      problems.push_back({"Cannot use " + device.name + ": " + child.error + ".",
                          "ibv_devinfo -v lists the ports and GIDs; choose with -d, -i and -g."});
      continue;
    }
    const bool is_preferred = child.answer.at(0) == preferred.text();
    if (is_preferred || !host.port) take_port(device, child.answer, choice, host);
    if (is_preferred) break;
  }
  if (!host.port) host.problems.insert(host.problems.end(), problems.begin(), problems.end());
}

void add_settings(Purpose purpose, Host& host) {
  const settings::Values values =
      settings::resolve(settings::program_name(), host.device.name).values;
  host.pool_ports = values.pool_ports;
  host.pool_allow = values.pool_allow;
  for (const settings::Setting& setting : settings::catalog()) {
    const std::string value = setting.codec.format(values);
    if (value != setting.codec.format({}))
      host.settings.push_back(std::string(setting.key) + " = " + value);
  }
  if (purpose != Purpose::check || !host.port) return;
  for (const Standby& standby : examine_standbys(host.device, values.pool_standby)) {
    if (standby.problem) host.problems.push_back(*standby.problem);
    if (const auto address = Address::parse(standby.address)) host.standbys.push_back(*address);
  }
}

}  // namespace

Host describe_this_host(Purpose purpose, PortChoice& choice, const Address& local) {
  const Survey found = survey(choice.device);
  Host host;
  host.version = VERBSHIM_VERSION;
  host.system = describe_system();
  host.processor = describe_processor();
  host.locked_memory_limit = locked_memory_limit();
  host.libibverbs = find_libibverbs();
  host.plugin = found.plugin;
  if (purpose == Purpose::bench && host.plugin.empty()) {
    use_own_settings_file();
    host.plugin = own_plugin();
  }
  host.problems = found.problems;
  // The other end may have come by another network, and then chooses IPv4 if it can.
  choose_port(found.devices, local.is_ipv4() ? local : Address(), choice, host);
  add_settings(purpose, host);
  return host;
}

}  // namespace verbshim::tools
