#include "emul/device/device.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include <atomic>
#include <cstring>

#include "common/descriptor.h"

namespace verbshim {
namespace {

struct MakingHidden : ThreadScope<MakingHidden> {};

// libibverbs keeps this field, and providers read it: irdma flushes a request that is posted to a
// failed queue pair only if it says ERR.
void record_state(ibv_qp* qp, ibv_qp_state state) {
  std::atomic_ref(qp->state).store(state, std::memory_order_relaxed);
}

}  // namespace

void* Device::hidden_mark() {
  static char mark;
  return &mark;
}

uint64_t lockable_bytes() {
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  return limit.rlim_cur == RLIM_INFINITY ? UINT64_MAX : limit.rlim_cur;
}

bool Device::making_hidden_object() { return MakingHidden::is_active(); }

void Device::query() { check(ops.query_device_ex(context_, nullptr, &limits_, sizeof(limits()))); }

void Device::fail_to_make(const char* what, bool is_memory) const {
  const int error = errno;
  if (Probing::is_active()) fail(error);
  const uint64_t limit = lockable_bytes();
  if (error != ENOMEM && error != EPERM && error != EAGAIN) {
    log(LogLevel::info, "%s: cannot make %s: %s", name(), what, strerror(error));
  } else if (is_memory && limit == UINT64_MAX) {
    log(LogLevel::error,
        "%s: cannot register %s: the machine, the control group or the device has no more memory",
        name(), what);
  } else if (is_memory) {
    log(LogLevel::error,
        "%s: no locked memory for %s; raise RLIMIT_MEMLOCK (ulimit -l, or LimitMEMLOCK= under "
        "systemd), now %ju KiB",
        name(), what, uintmax_t{limit >> 10});
  } else {
    log(LogLevel::error, "%s: cannot make %s: the device has no more%s", name(), what,
        limit != UINT64_MAX ? ", or it needs locked memory past RLIMIT_MEMLOCK" : "");
  }
  fail(error);
}

Owned<ibv_comp_channel> Device::create_channel() const {
  Owned<ibv_comp_channel> channel(check(ibv_create_comp_channel(context_)),
                                  {ibv_destroy_comp_channel});
  make_non_blocking(channel->fd);
  return channel;
}

// The makers below also fill in the fields that libibverbs sets after the vendor returns.

Owned<ibv_pd> Device::alloc_pd() const {
  Owned<ibv_pd> pd(check(ops.alloc_pd(context_)), {ops.dealloc_pd});
  pd->context = context_;
  return pd;
}

void Device::initialise(ibv_cq& cq, ibv_comp_channel* channel, void* cq_context) const {
  cq.context = context_;
  cq.channel = channel;
  cq.cq_context = cq_context;
  cq.comp_events_completed = 0;
  cq.async_events_completed = 0;
  pthread_mutex_init(&cq.mutex, nullptr);
  pthread_cond_init(&cq.cond, nullptr);
}

Owned<ibv_cq> Device::create_cq(int entries, ibv_comp_channel* channel) const {
  const MakingHidden hidden;
  Owned<ibv_cq> cq(ops.create_cq(context_, entries, channel, 0), {ops.destroy_cq});
  if (!cq) fail_to_make("a completion queue");
  initialise(*cq, channel, hidden_mark());
  return cq;
}

Owned<ibv_cq> Device::create_backing_cq(ibv_cq& visible, int entries, int vector) const {
  Owned<ibv_cq> cq(check(ops.create_cq(context_, entries, visible.channel, vector)),
                   {ops.destroy_cq});
  initialise(*cq, visible.channel, &visible);
  return cq;
}

Owned<ibv_ah> Device::create_ah(ibv_pd* pd, ibv_ah_attr attr) const {
  Owned<ibv_ah> ah(check(ops.create_ah(pd, &attr)), {ops.destroy_ah});
  ah->context = context_;
  ah->pd = pd;
  return ah;
}

Owned<ibv_mr> Device::register_memory(ibv_pd* pd, void* address, size_t length) const {
  Owned<ibv_mr> mr(
      ops.reg_mr(pd, address, length, reinterpret_cast<uintptr_t>(address), IBV_ACCESS_LOCAL_WRITE),
      {ops.dereg_mr});
  if (!mr) fail_to_make("the plugin's buffers", true);
  mr->context = context_;
  mr->pd = pd;
  mr->addr = address;
  mr->length = length;
  return mr;
}

Owned<ibv_qp> Device::create_hidden_qp(ibv_pd* pd, ibv_cq* send_cq, ibv_cq* recv_cq,
                                       ibv_qp_cap& cap, ibv_srq* srq, ibv_qp_type type) const {
  const MakingHidden hidden;
  const CreatingQp creating;
  ibv_qp_init_attr attr{};
  attr.qp_context = hidden_mark();
  attr.send_cq = send_cq;
  attr.recv_cq = recv_cq;
  attr.srq = srq;
  attr.cap = cap;
  attr.qp_type = type;
  Owned<ibv_qp> qp(ops.create_qp(pd, &attr), {ops.destroy_qp});
  if (!qp) fail_to_make("a queue pair");
  cap = attr.cap;
  return qp;
}

Owned<ibv_srq> Device::create_hidden_srq(ibv_pd* pd, uint32_t entries) const {
  const MakingHidden hidden;
  ibv_srq_init_attr attr{.srq_context = hidden_mark(), .attr = {entries, 1, 0}};
  Owned<ibv_srq> srq(check(ops.create_srq(pd, &attr)), {ops.destroy_srq});
  srq->context = context_;
  srq->srq_context = hidden_mark();
  srq->pd = pd;
  srq->events_completed = 0;
  pthread_mutex_init(&srq->mutex, nullptr);
  pthread_cond_init(&srq->cond, nullptr);
  return srq;
}

Owned<ibv_qp> Device::create_qp(ibv_qp_init_attr_ex& attr) const {
  const CreatingQp creating;
  if (attr.create_flags == 0) attr.comp_mask &= ~IBV_QP_INIT_ATTR_CREATE_FLAGS;
  // Some vendors have only the plain verb; its attributes are the head of the extended ones.
  ibv_qp* qp = attr.comp_mask == IBV_QP_INIT_ATTR_PD
                   ? ops.create_qp(attr.pd, reinterpret_cast<ibv_qp_init_attr*>(&attr))
                   : ops.create_qp_ex(context_, &attr);
  return {check(qp), {ops.destroy_qp}};
}

int Device::modify(ibv_qp* qp, ibv_qp_attr attr, int mask) const {
  const int result = ops.modify_qp(qp, &attr, mask);
  if (result == 0 && (mask & IBV_QP_STATE) != 0) record_state(qp, attr.qp_state);
  return errno_of(result);
}

int Device::query(ibv_qp* qp, ibv_qp_attr& attr, int mask, ibv_qp_init_attr& init) const {
  const int result = ops.query_qp(qp, &attr, mask, &init);
  // A device that does not fill in the state leaves RESET there.
  if (result == 0 && (mask & IBV_QP_STATE) != 0 && attr.qp_state != IBV_QPS_RESET) {
    record_state(qp, attr.qp_state);
  }
  return errno_of(result);
}

int Device::move_to(ibv_qp* qp, ibv_qp_state state) const {
  ibv_qp_attr attr{};
  attr.qp_state = state;
  return modify(qp, attr, IBV_QP_STATE);
}

int Device::move_to_init(ibv_qp* qp, uint8_t port) const {
  ibv_qp_attr attr{};
  attr.qp_state = IBV_QPS_INIT;
  attr.port_num = port;
  return modify(qp, attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
}

void PinnedBuffer::Unmap::operator()(std::byte* pages) const { munmap(pages, length); }

PinnedBuffer::PinnedBuffer(const Device& device, ibv_pd* pd, size_t length)
    : pages_(nullptr, Unmap{0}) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  length = (length + page - 1) / page * page;
  void* pages = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) fail(errno);
  pages_ = {static_cast<std::byte*>(pages), Unmap{length}};
  check(madvise(pages, length, MADV_DONTFORK));
  region_ = device.register_memory(pd, pages, length);
}

}  // namespace verbshim
