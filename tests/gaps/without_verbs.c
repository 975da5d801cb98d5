// Preloaded, this takes verbs away from Soft-RoCE underneath its provider, as other adapters lack
// them. WITHOUT_VERBS lists them by the names of their settings, with a space on either side.
//
// srq_sges is qedr's max_srq_sge of 0, and srq_creation is pvrdma's refusal of what it reports.
// With part_id the device takes a ConnectX-5's, since perftest uses ibv_wr_*() only on those.
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

static bool lacks(const char* name) {
  const char* list = getenv("WITHOUT_VERBS");
  return list != NULL && strstr(list, name) != NULL;
}

// RTLD_NEXT misses a libibverbs that a module of the program brought in privately.
static void* next(const char* name) {
  void* command = dlsym(RTLD_NEXT, name);
  return command != NULL ? command : dlsym(dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD), name);
}

// Each command takes at most eleven arguments, all integers or pointers.
#define PARAMETERS \
  void *a, void *b, void *c, void *d, void *e, void *f, void *g, void *h, void *i, void *j, void *k
#define CALL_NEXT() ((int (*)(PARAMETERS))next(__func__))(a, b, c, d, e, f, g, h, i, j, k)

#pragma GCC visibility push(default)

int ibv_cmd_create_cq_ex(PARAMETERS) { return lacks(" cq_ex ") ? errno = EOPNOTSUPP : CALL_NEXT(); }
int ibv_cmd_query_qp(PARAMETERS) { return lacks(" query_qp ") ? errno = EOPNOTSUPP : CALL_NEXT(); }
int ibv_cmd_resize_cq(PARAMETERS) {
  return lacks(" cq_resize ") ? errno = EOPNOTSUPP : CALL_NEXT();
}

int ibv_cmd_create_srq(PARAMETERS) {
  return lacks(" srq_creation ") || lacks(" srq_sges ") ? errno = EINVAL : CALL_NEXT();
}

// The provider refuses inline data beyond what the kernel has granted.
static int grant(int error, struct ibv_qp_cap* cap) {
  if (error == 0 && lacks(" inline_data ")) cap->max_inline_data = 0;
  return error;
}

int ibv_cmd_create_qp(PARAMETERS) {
  return grant(CALL_NEXT(), &((struct ibv_qp_init_attr*)c)->cap);
}

int ibv_cmd_create_qp_ex2(PARAMETERS) {
  struct ibv_qp_init_attr_ex* attr = c;
  if (lacks(" qp_ex ") && (attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0) {
    return errno = EOPNOTSUPP;
  }
  return grant(CALL_NEXT(), &attr->cap);
}

int ibv_cmd_query_device_any(PARAMETERS) {
  const int error = CALL_NEXT();
  struct ibv_device_attr* limits = c;
  if (error != 0 || limits == NULL) return error;
  if (lacks(" srq_sges ")) limits->max_srq_sge = 0;
  if (lacks(" part_id ")) limits->vendor_part_id = 4119;
  return 0;
}

#pragma GCC visibility pop
