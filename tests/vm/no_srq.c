// Preloaded, this takes the SRQ away from every verbs device underneath its vendor's provider:
// the device reports max_srq = 0 and refuses to create one, as an Intel E810 does.
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>

#pragma GCC visibility push(default)

int ibv_cmd_create_srq(void) { return errno = EOPNOTSUPP; }
int ibv_cmd_create_srq_ex(void) { return errno = EOPNOTSUPP; }

int ibv_cmd_query_device_any(void* context, void* input, struct ibv_device_attr_ex* attr,
                             size_t attr_size, void* response, void* response_size) {
  // RTLD_NEXT would miss a libibverbs that a module of the program brought in privately.
  void* libibverbs = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD);
  __typeof__(ibv_cmd_query_device_any)* query = dlsym(libibverbs, __func__);
  const int error = query(context, input, attr, attr_size, response, response_size);
  dlclose(libibverbs);

  if (error == 0 && attr != NULL) {
    attr->orig_attr.max_srq = attr->orig_attr.max_srq_wr = attr->orig_attr.max_srq_sge = 0;
    attr->orig_attr.device_cap_flags &= ~IBV_DEVICE_SRQ_RESIZE;
  }
  return error;
}

#pragma GCC visibility pop
