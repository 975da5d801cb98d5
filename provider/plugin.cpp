// Getting loaded. libibverbs gives a device to the first provider that matches it, so the plugin
// claims none and instead stands between each vendor and verbs_set_ops().
#include <dlfcn.h>

#include <string>

#include "common/log.h"
#include "emul/qp/queue_pair.h"
#include "hooks/hooks.h"
#include "provider/imports.h"
#include "provider/op_layout.h"

namespace verbshim {
namespace {

constexpr std::array kKnownAbis{VERBSHIM_KNOWN_ABIS};

// The two private structs of registration, the same in every known ABI.
struct MatchEntry {
  static constexpr uint8_t kByDriverId = 3;

  void* driver_data;
  uint64_t driver_id;
  uint16_t vendor;
  uint16_t device;
  uint8_t kind;
};

struct Driver {
  const char* name;
  uint32_t lowest_kernel_abi;
  uint32_t highest_kernel_abi;
  const MatchEntry* match_table;
  const void* static_providers;
  bool (*match_device)(void* sysfs_device);
  std::array<void*, 4> never_called;
};

// Set once by the constructor. None has a destructor, since verbs may be called during exit.
OpLayout layout;
Platform platform;
SetOps real_set_ops;
void (*real_uninit_context)(verbs_context*);

void set_ops(verbs_context* context, const void* table) {
  vendor_will_set_ops(layout.context_of(context));
  real_set_ops(context, table);
  vendor_set_ops(platform, layout.context_of(context), layout.read(table));
}

void uninit_context(verbs_context* context) {
  vendor_freed_context(layout.context_of(context));
  real_uninit_context(context);
}

template <typename Function>
bool redirect_all(const std::vector<Import>& imports, Function* target) {
  return std::ranges::all_of(imports, [&](const Import& import) {
    return import.redirect(reinterpret_cast<void*>(target));
  });
}

void hook_vendors() noexcept try {
  if (!redirect_all(find_imports("verbs_uninit_context"), uninit_context) ||
      !redirect_all(find_imports("verbs_set_ops"), set_ops)) {
    fail(errno);
  }
} catch (const std::exception& error) {
  log(LogLevel::warn, "cannot reach a vendor's provider, which stays as it is: %s", error.what());
}

// Where this fails, a peer with few retries is seen to have them, and gets full depth instead.
void hook_rdmacm() {
  // Packagers who bundle the library put a hash before ".so".
  const std::vector<Import> writes = find_imports("write", nullptr, "/librdmacm");
  const Guard guard(process_lock());
  redirect_all(writes, hooked_cm_write);
}

// libibverbs asks before it asks any provider that was loaded later, and has loaded them all.
bool match_device(void* /*sysfs_device*/) {
  hook_vendors();
  return false;
}

constexpr auto kEveryDriver = [] {
  std::array<MatchEntry, 128> table{};  // The last entry stays empty, as the end.
  for (size_t i = 0; i + 1 < table.size(); ++i) {
    table[i] = {nullptr, i + 1, 0, 0, MatchEntry::kByDriverId};
  }
  return table;
}();

constexpr Driver kDriver{"verbshim", 0, UINT32_MAX, kEveryDriver.data(), nullptr, match_device, {}};

// Returns what it could not make sense of, or null.
const char* install() {
  void* library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (library == nullptr) return "it is not a shared library";
  void (*register_driver)(const Driver*) = nullptr;
  for (const int abi : kKnownAbis) {
    if (void* found = dlsym(library, ("verbs_register_driver_" + std::to_string(abi)).c_str())) {
      register_driver = reinterpret_cast<decltype(register_driver)>(found);
    }
  }
  real_set_ops = reinterpret_cast<SetOps>(dlsym(library, "verbs_set_ops"));
  real_uninit_context =
      reinterpret_cast<decltype(real_uninit_context)>(dlsym(library, "verbs_uninit_context"));
  if (register_driver == nullptr || real_set_ops == nullptr || real_uninit_context == nullptr) {
    return "its private ABI number is unknown";
  }

  const std::optional<OpLayout> probed = OpLayout::probe(library, real_set_ops);
  const std::optional<ExtendedFlag> flag = probe_extended_flag(sizeof(QpProxy::room));
  if (!probed || !flag) return "its private tables have an unknown layout";
  layout = *probed;
  platform = {
      .set_ops = [](ibv_context* context, const DeviceOps& ops) { layout.write(context, ops); },
      .hook_rdmacm = hook_rdmacm,
      .extended_flag_offset = flag->offset,
      .extended_flag = flag->bit};

  // With no context hooked, the stand-ins only pass their calls on.
  const auto* inside = reinterpret_cast<const void*>(real_set_ops);
  const std::vector<Import> reads = find_imports("read", inside);
  const std::vector<Import> ioctls = find_imports("ioctl", inside);
  if (reads.empty() || ioctls.empty() || !redirect_all(reads, hooked_read) ||
      !redirect_all(ioctls, hooked_ioctl)) {
    return "its calls of read and ioctl cannot be redirected";
  }
  register_driver(&kDriver);
  hook_vendors();
  return nullptr;
}

[[gnu::constructor]] void load() noexcept {
  const int saved_errno = errno;
  try {
    // A preloaded copy and an installed one may both be here, and the first is the one wanted.
    const char* puzzle = loaded_earlier("libverbshim-rdmav", &platform) ? nullptr : install();
    if (puzzle != nullptr) {
      log(LogLevel::warn, "this libibverbs is not supported (%s); nothing is emulated", puzzle);
    }
  } catch (const std::exception& error) {
    log(LogLevel::warn, "cannot start (%s); nothing is emulated", error.what());
  }
  dlerror();  // A failed look-up above is not the program's to find.
  errno = saved_errno;
}

}  // namespace
}  // namespace verbshim
