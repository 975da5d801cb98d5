// What `verbshim run` preloads. libibverbs loads no driver at all if the vendors' libraries that a
// program links claim every device, so this loads the plugin when a vendor opens one.
//
// It needs only the C library. Preloading the plugin itself would bring this machine's libibverbs
// and C++ library into every process, ahead of the program's own.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>

// Every vendor makes its context with this before it calls verbs_set_ops(). It is the same in all
// known private ABIs.
typedef void* MakeContext(void* device, int fd, size_t size, void* offset, uint32_t driver_id);
__attribute__((visibility("default"))) MakeContext _verbs_init_and_alloc_context;

// As the loaded library `name` and those that it needs define it, or null.
static MakeContext* definition_for(const char* name) {
  void* library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
  if (library == NULL) return NULL;
  MakeContext* found = dlsym(library, "_verbs_init_and_alloc_context");
  dlclose(library);
  return found;
}

static void warn_once(const char* cause) {
  static atomic_flag warned = ATOMIC_FLAG_INIT;
  if (atomic_flag_test_and_set(&warned)) return;
  fprintf(stderr, "verbshim: warning: cannot load the plugin (%s); nothing is emulated\n", cause);
}

void* _verbs_init_and_alloc_context(void* device, int fd, size_t size, void* offset,
                                    uint32_t driver_id) {
  // RTLD_NEXT misses a libibverbs that a module of the program brought in privately.
  Dl_info vendor;
  MakeContext* real =
      dladdr(__builtin_return_address(0), &vendor) != 0 ? definition_for(vendor.dli_fname) : NULL;
  if (real == NULL) real = dlsym(RTLD_NEXT, __func__);
  if (real == NULL) {
    errno = ENOSYS;
    return NULL;
  }

  if (real != definition_for("libibverbs.so.1")) {
    warn_once("the program's libibverbs has another name than libibverbs.so.1");
  } else if (dlopen("$ORIGIN/" VERBSHIM_PLUGIN_FILE, RTLD_NOW) == NULL) {
    warn_once(dlerror());
  }
  dlerror();  // A failed look-up above is not the program's to find.
  return real(device, fd, size, offset, driver_id);
}
