// Preloaded in a server and its client, this keeps the client waiting from before rdma_listen until
// after rdma_accept, for one connection per listener. It closes two races that need no plugin:
// - With -R, perftest 4.5 lets its client go before the server's second rdma_listen, and a client
//   that is rejected crashes in its retry.
// - Soft-iWARP answers before it reads the socket, and leaves a quick first message lying there.
#include <dlfcn.h>
#include <fcntl.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdlib.h>
#include <unistd.h>

#define NEXT(function) ((__typeof__(function)*)dlsym(RTLD_NEXT, #function))

// A file that exists while the server waits for its connection.
static const char* mark(void) { return getenv("LISTENER_MARK"); }

static void await_mark(bool exists) {
  while ((access(mark(), F_OK) == 0) != exists) usleep(10000);
}

#pragma GCC visibility push(default)

int rdma_listen(struct rdma_cm_id* id, int backlog) {
  // Always late, so that a client which does not wait fails every time and not now and then.
  usleep(200000);
  const int result = NEXT(rdma_listen)(id, backlog);
  if (result == 0) close(creat(mark(), 0600));
  return result;
}

int rdma_accept(struct rdma_cm_id* id, struct rdma_conn_param* conn_param) {
  const int result = NEXT(rdma_accept)(id, conn_param);
  if (result == 0) unlink(mark());
  return result;
}

int rdma_connect(struct rdma_cm_id* id, struct rdma_conn_param* conn_param) {
  await_mark(true);
  const int result = NEXT(rdma_connect)(id, conn_param);
  if (result == 0) await_mark(false);
  return result;
}

#pragma GCC visibility pop
