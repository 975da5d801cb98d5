// Loading the plugin, each case in a process of its own. This program replaces dlsym, to stand in
// for libibverbs when the plugin registers and to show it releases that it cannot understand.

#include <dlfcn.h>
#include <gtest/gtest.h>
#include <infiniband/verbs.h>

#include <array>
#include <filesystem>
#include <fstream>

namespace {

struct Driver {
  const char* name;
  std::array<uint32_t, 2> kernel_abi_range;
  std::array<void*, 2> tables;
  bool (*match_device)(void* sysfs_device);
};

using SetOps = void (*)(void* context, void* const* table);

const Driver* registered = nullptr;
std::string_view hidden_symbol = "none";
SetOps odd_set_ops = nullptr;

void* real_dlsym(void* library, const char* name) {
  static auto* const real =
      reinterpret_cast<decltype(&dlsym)>(dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34"));
  return real(library, name);
}

void register_driver(const Driver* driver) { registered = driver; }

void* load(const char* path) {
  void* library = dlopen(path, RTLD_NOW);
  if (library == nullptr) throw std::runtime_error(dlerror());
  return library;
}

// Opens a new context, and leaves it open.
bool has_srq(void* vendor) {
  const auto list =
      reinterpret_cast<decltype(&ibv_get_device_list)>(real_dlsym(vendor, "ibv_get_device_list"));
  ibv_device_attr attr{};
  return ibv_query_device(ibv_open_device(list(nullptr)[0]), &attr) == 0 && attr.max_srq > 0;
}

std::string mappings_of_libraries() {
  std::ifstream maps("/proc/self/maps");
  std::string found;
  for (std::string line; std::getline(maps, line);) {
    if (line.find("/libibverbs.so") != line.npos || line.find("/librdmacm.so") != line.npos) {
      found += line;
    }
  }
  return found;
}

// `holds` runs in a child, whose stderr must match `log`.
void expect_in_child(bool (*holds)(), const char* log) {
  setenv("VERBSHIM_CONFIG", "/dev/null", 1);
  EXPECT_EXIT(exit(holds() ? 0 : 1), testing::ExitedWithCode(0), log);
}

TEST(Loader, HooksAVendorThatWasLoadedFirst) {
  expect_in_child(
      [] {
        void* vendor = load(DEVICE_PATH);
        const bool had_srq = has_srq(vendor);
        load(PLUGIN_PATH);
        return !had_srq && has_srq(vendor);
      },
      "^$");
}

TEST(Loader, HooksAVendorThatWasLoadedLastAndClaimsNoDevice) {
  expect_in_child(
      [] {
        load(PLUGIN_PATH);
        void* vendor = load(DEVICE_PATH);
        const bool had_srq = has_srq(vendor);
        return !had_srq && !registered->match_device(nullptr) && has_srq(vendor);
      },
      "^$");
}

TEST(Loader, PutsPageProtectionBack) {
  expect_in_child(
      [] {
        void* vendor = load(DEVICE_PATH);
        const std::string before = mappings_of_libraries();
        load(PLUGIN_PATH);
        return has_srq(vendor) && !before.empty() && mappings_of_libraries() == before;
      },
      "^$");
}

TEST(Loader, SecondCopyStaysOut) {
  expect_in_child(
      [] {
        const std::string copy =
            testing::TempDir() + "libverbshim-rdmav0.so." + std::to_string(getpid());
        std::filesystem::copy_file(PLUGIN_PATH, copy);
        void* vendor = load(DEVICE_PATH);
        load(PLUGIN_PATH);
        const Driver* first = registered;
        load(copy.c_str());
        std::filesystem::remove(copy);
        return registered == first && has_srq(vendor);
      },
      "^$");
}

bool changes_nothing() {
  void* vendor = load(DEVICE_PATH);
  load(PLUGIN_PATH);
  return registered == nullptr && !has_srq(vendor) && !has_srq(vendor);
}

constexpr const char* kOneWarning = "^verbshim: warn[^\n]*not supported[^\n]*\n$";

TEST(Loader, WarnsOnceWhenASymbolIsMissing) {
  for (const char* name : {"verbs_register_driver_", "verbs_set_ops", "ibv_query_ece"}) {
    hidden_symbol = name;
    expect_in_child(changes_nothing, kOneWarning);
  }
  hidden_symbol = "none";
}

TEST(Loader, WarnsOnceWhenTheTableMakesNoSense) {
  const SetOps ignores_it = [](void* /*context*/, void* const* /*table*/) {};
  const SetOps reverses_it = [](void* context, void* const* table) {
    std::array<void*, 128> reversed{};
    std::reverse_copy(table, table + reversed.size(), reversed.begin());
    reinterpret_cast<SetOps>(real_dlsym(RTLD_DEFAULT, "verbs_set_ops"))(context, reversed.data());
  };
  for (const SetOps odd : {ignores_it, reverses_it}) {
    odd_set_ops = odd;
    expect_in_child(changes_nothing, kOneWarning);
  }
  odd_set_ops = nullptr;
}

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" [[gnu::visibility("default")]] void* dlsym(void* library, const char* name) noexcept {
  void* found = real_dlsym(library, name);
  if (library == RTLD_DEFAULT || found == nullptr) return found;
  const std::string_view symbol = name;
  if (symbol.starts_with(hidden_symbol)) return nullptr;
  if (symbol.starts_with("verbs_register_driver_")) return reinterpret_cast<void*>(register_driver);
  if (symbol == "verbs_set_ops" && odd_set_ops != nullptr) {
    return reinterpret_cast<void*>(odd_set_ops);
  }
  return found;
}
