#include "tools/installation.h"

#include "tools/features.h"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <sstream>

#include "common/settings/resolve.h"
#include "common/settings/values.h"

namespace verbshim::tools {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSystemDriverFolder = "/etc/libibverbs.d";

// The C string in `binary` that holds `part`, up to where that starts.
std::string text_before(const std::string& binary, const std::string& part) {
  const size_t end = binary.find(part);
  if (end == std::string::npos) return "";
  const size_t start = binary.rfind('\0', end) + 1;
  return binary.substr(start, end - start);
}

fs::path own_folder() { return fs::read_symlink("/proc/self/exe").parent_path(); }

std::string loaded_plugin() {
  std::string path;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* found) {
        const bool is_plugin =
            fs::path(library->dlpi_name).filename().string().starts_with(kPluginStem);
        if (is_plugin) *static_cast<std::string*>(found) = library->dlpi_name;
        return is_plugin ? 1 : 0;
      },
      &path);
  return path;
}

Words describe(ibv_device* device) {
  const std::string name = ibv_get_device_name(device);
  try {
    const Owned<ibv_context> context = open_device(name);
    ibv_device_attr attributes{};
    ibv_port_attr port{};
    must(ibv_query_device(context.get(), &attributes), "ibv_query_device");
    must(ibv_query_port(context.get(), 1, &port), "ibv_query_port");
    const char* link = port.link_layer == IBV_LINK_LAYER_ETHERNET ? "RoCE" : "InfiniBand";
    std::ostringstream hardware;
    hardware << "vendor 0x" << std::hex << attributes.vendor_id << ", part 0x"
             << attributes.vendor_part_id << ", firmware " << attributes.fw_ver;
    return {name, device->transport_type == IBV_TRANSPORT_IWARP ? "iWARP" : link, hardware.str()};
  } catch (const std::system_error& error) {
    return {name, "unknown", error.what()};
  }
}

// Returns the plugin's path, then three words for each device.
Words list_devices() {
  // A fault in the plugin's hooks must not hide the devices.
  emulate_only(nullptr);
  const Owned<ibv_device*> list(ibv_get_device_list(nullptr), ibv_free_device_list);
  if (!list && errno != ENOSYS) fail("ibv_get_device_list", errno);
  Words answer(1);
  for (ibv_device** device = list.get(); device != nullptr && *device != nullptr; ++device) {
    for (std::string& word : describe(*device)) answer.push_back(std::move(word));
  }
  // Under `verbshim run`, the plugin may come only when a device is opened.
  answer[0] = loaded_plugin();
  return answer;
}

Advice explain_no_devices() {
  std::error_code error;
  if (!fs::is_empty("/sys/class/infiniband", error) && !error) {
    return {"The kernel has RDMA devices, but libibverbs finds none.",
            "Load the ib_uverbs module, install the vendors' providers (ibverbs-providers on "
            "Debian), and in a container pass /dev/infiniband in."};
  }
  return {"This machine has no RDMA device.",
          "Load the adapter's kernel driver, or try Soft-RoCE on an Ethernet interface, as root: "
          "rdma link add rxe0 type rxe netdev eth0"};
}

bool names_plugin(std::string_view driver) {
  return driver == "verbshim" || driver.ends_with("/libverbshim");
}

// The name that the environment gives for the plugin, or an empty string.
std::string driver_in_environment() {
  const char* list = getenv(drivers_variable());
  for (const std::string_view driver : settings::split(list != nullptr ? list : "", ":;")) {
    if (names_plugin(driver)) return std::string(driver);
  }
  return "";
}

std::string how_to_enable(const Libibverbs& libibverbs, const std::string& for_one) {
  if (libibverbs.driver_folder == kSystemDriverFolder) {
    return "Install the package, or a build with the prefix /usr. " + for_one;
  }
  const std::string prefix = fs::path(libibverbs.driver_folder).parent_path().parent_path();
  return for_one + ". For all that use this libibverbs: verbshim enable " + shell_word(prefix);
}

}  // namespace

Libibverbs find_libibverbs() {
  const Owned<void> library(dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD), dlclose);
  link_map* map = nullptr;
  if (!library || dlinfo(library.get(), RTLD_DI_LINKMAP, &map) != 0) {
    throw std::runtime_error("cannot find libibverbs.so.1");
  }
  return inspect_libibverbs(map->l_name);
}

Libibverbs inspect_libibverbs(const std::string& path) {
  // No call gives these. They are compiled into the names that the library opens.
  const std::string binary = contents(path);
  const std::string provider_name = "lib%s-rdmav";
  const size_t name_at = binary.find(provider_name);
  Libibverbs found{.path = fs::canonical(path),
                   .provider_folder = text_before(binary, "/" + provider_name),
                   .driver_folder = text_before(binary, "/libibverbs.d") + "/libibverbs.d"};
  if (name_at != std::string::npos) {
    found.private_abi = strtoul(&binary[name_at + provider_name.size()], nullptr, 10);
  }
  return found;
}

std::string own_plugin() {
  const fs::path installed = own_folder() / VERBSHIM_PROVIDER_FROM_BIN / VERBSHIM_PLUGIN_FILE;
  for (const fs::path& path : {installed, own_folder() / "../provider" / VERBSHIM_PLUGIN_FILE}) {
    if (access(path.c_str(), R_OK) == 0) return fs::canonical(path);
  }
  throw std::runtime_error("cannot read the plugin " + installed.lexically_normal().string() +
                           "; install verbshim again");
}

std::string plugin_file(unsigned private_abi) {
  return std::string(kPluginStem) + std::to_string(private_abi) + ".so";
}

const char* drivers_variable() {
  const bool uses_old_name = getenv("RDMAV_DRIVERS") == nullptr && getenv("IBV_DRIVERS") != nullptr;
  return uses_old_name ? "IBV_DRIVERS" : "RDMAV_DRIVERS";
}

DriverLine find_driver_line(const std::string& folder) {
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(folder, error)) {
    const std::string text = entry.is_regular_file(error) ? contents(entry.path()) : "";
    for (const std::string_view line : settings::split(text, "\n")) {
      const auto words = settings::split(line, " \t");
      if (words.size() >= 2 && words[0] == "driver" && names_plugin(words[1])) {
        return {entry.path(), std::string(words[1])};
      }
    }
  }
  return {};
}

std::string shell_word(const std::string& text) {
  const auto is_plain = [](unsigned char c) { return isalnum(c) != 0 || strchr("/._+-", c); };
  if (std::ranges::all_of(text, is_plain)) return text;
  std::string quoted = "'";
  for (const char c : text) quoted += c == '\'' ? "'\\''" : std::string(1, c);
  return quoted + "'";
}

void use_own_settings_file() {
  const char* chosen = getenv(settings::kFileVariable);
  if ((chosen != nullptr && *chosen != '\0') || access(settings::kSystemFile, F_OK) == 0) return;
  const fs::path path = own_folder().parent_path() / "etc/verbshim.conf";
  if (access(path.c_str(), F_OK) == 0) setenv(settings::kFileVariable, path.c_str(), 1);
}

void load_plugin(const std::string& path) {
  if (dlopen(path.c_str(), RTLD_NOW) == nullptr) throw std::runtime_error(dlerror());
}

Survey survey(const std::string& device) {
  const ChildResult child = in_child(list_devices);
  Survey found;
  if (!child.error.empty()) {
    found.problems.push_back(
        {"Cannot list the RDMA devices: " + child.error + ".", "See whether ibv_devinfo works."});
    return found;
  }
  found.plugin = child.answer.at(0);
  std::vector<std::string_view> names;
  for (size_t i = 1; i + 2 < child.answer.size(); i += 3) {
    names.emplace_back(child.answer[i]);
    if (!device.empty() && device != child.answer[i]) continue;
    found.devices.push_back({child.answer[i], child.answer[i + 1], child.answer[i + 2]});
  }
  if (names.empty()) {
    found.problems.push_back(explain_no_devices());
  } else if (found.devices.empty()) {
    found.problems.push_back(
        {"There is no device " + device + ".", "Choose " + settings::list_of(names) + "."});
  }
  return found;
}

std::string trace_loading(const Libibverbs& libibverbs, std::vector<Advice>& problems) {
  const std::string for_one = "For one program, without root: verbshim run -- PROGRAM";
  const DriverLine line = find_driver_line(libibverbs.driver_folder);
  const std::string from_environment = driver_in_environment();
  const std::string driver = from_environment.empty() ? line.driver : from_environment;
  if (driver.empty()) {
    problems.push_back({"Programs do not load the plugin: no file in " + libibverbs.driver_folder +
                            " has the line 'driver verbshim'.",
                        how_to_enable(libibverbs, for_one)});
    return "";
  }
  const fs::path folder = driver.starts_with('/') ? fs::path(driver).parent_path().string()
                                                  : libibverbs.provider_folder;
  std::string path = folder / plugin_file(libibverbs.private_abi);
  const ChildResult child = in_child([&] {
    load_plugin(path);
    return Words{};
  });
  if (child.error.empty()) return path;
  std::string remedy =
      "Install a verbshim that knows private ABI " + std::to_string(libibverbs.private_abi);
  remedy += from_environment.empty() ? ", or remove " + line.file + ". " + for_one
                                     : ", or correct " + std::string(drivers_variable()) + ".";
  problems.push_back({"libibverbs cannot load the plugin: " + child.error + ".", remedy});
  return "";
}

}  // namespace verbshim::tools
