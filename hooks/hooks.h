#pragma once

#include <sys/types.h>

#include "emul/device/device_ops.h"

// What provider/ needs to put the hooks in place.
namespace verbshim {

// These are the calls back into provider/. They never change once the plugin has loaded.
struct Platform {
  // Replaces those of a context's ops that are not null here.
  void (*set_ops)(ibv_context* context, const DeviceOps& ops);
  // Gives librdmacm hooked_cm_write(), if the program has loaded it by now.
  void (*hook_rdmacm)();
  // Where ibv_qp_to_qp_ex() looks, from the start of a queue pair, and for which bit.
  size_t extended_flag_offset;
  uint32_t extended_flag;
};

// A vendor is about to set ops, perhaps on a new context where one that failed to open has been.
void vendor_will_set_ops(ibv_context* context) noexcept;
// A vendor has set these of its ops, and may do so again. `platform` lives for ever.
void vendor_set_ops(const Platform& platform, ibv_context* context, const DeviceOps& ops) noexcept;
// The vendor is freeing the context, perhaps because it failed to open.
void vendor_freed_context(ibv_context* context) noexcept;

// Stand-ins for libibverbs' own imports.
ssize_t hooked_read(int fd, void* buffer, size_t length);
int hooked_ioctl(int fd, unsigned long request, ...);
// And for one of librdmacm's.
ssize_t hooked_cm_write(int fd, const void* buffer, size_t length);

}  // namespace verbshim
