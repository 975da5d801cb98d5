// Hooks on the context as a whole, and on protection domains.
#include <dlfcn.h>

#include <cstdlib>

#include "hooks/boundary.h"
#include "hooks/context.h"

namespace verbshim {
namespace {

// Each SRQ in use takes a CQ and a descriptor.
constexpr int kMaxSrqs = 65536;

// From 1.21 on, libfabric makes an XRC queue pair on an RDMA CM id that has no device yet. That
// fails inside librdmacm, on any adapter, and libfabric then retries without end.
bool has_libfabric_with_broken_xrc() {
  constexpr uint32_t kFirstBroken = 1 << 16 | 21;
  void* library = dlopen("libfabric.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return false;
  const auto version = reinterpret_cast<uint32_t (*)()>(dlsym(library, "fi_version"));
  const bool is_broken = version != nullptr && version() >= kFirstBroken;
  dlclose(library);
  return is_broken;
}

// Told to share a receive queue, libfabric lists a device with XRC as two domains that cannot talk
// to each other, and Open MPI spreads its ranks over all that are listed.
bool xrc_would_break_libfabric(const DeviceContext& ctx) {
  if (ctx.options.xrc != Emulation::automatic || secure_getenv("FI_OFI_RXM_USE_SRX") == nullptr) {
    return false;
  }
  if (secure_getenv("FI_VERBS_PREFER_XRC") == nullptr) return true;
  if (!has_libfabric_with_broken_xrc()) return false;
  static std::atomic<bool> warned{false};
  if (!warned.exchange(true)) {
    log(LogLevel::warn,
        "%s: XRC is not offered, because libfabric 1.21 and later cannot connect over it; "
        "xrc = always offers it all the same",
        ctx.device.name());
  }
  return true;
}

// On iWARP each member is staged as deeply as its whole SRQ, which takes more memory than a private
// queue. Programs that can do without an SRQ, such as SPDK and PSM3, choose by max_srq.
bool srq_would_cost_more(const DeviceContext& ctx) {
  return ctx.options.srq == Emulation::automatic && ctx.device.is_iwarp() &&
         !ctx.capabilities.reports_srq();
}

int query_device_ex(ibv_context* context, const ibv_query_device_ex_input* input,
                    ibv_device_attr_ex* attr, size_t size) {
  Context& state = Context::of(context);
  if (const int error = state.vendor().query_device_ex(context, input, attr, size)) return error;
  if (!state.is_open()) return 0;
  return returning_errno([&] {
    const Context::Features& features = state.features();
    ibv_device_attr& limits = attr->orig_attr;
    if (features.xrc && !xrc_would_break_libfabric(state.ctx)) {
      limits.device_cap_flags |= IBV_DEVICE_XRC;
    }
    if (features.srq) {
      limits.max_srq = srq_would_cost_more(state.ctx) ? 0 : std::min(kMaxSrqs, limits.max_cq / 2);
      limits.max_srq_wr = static_cast<int>(max_srq_entries(state.ctx.device, state.ctx.options));
      limits.max_srq_sge = kMaxReceiveSge;
      limits.device_cap_flags |= IBV_DEVICE_SRQ_RESIZE;
    }
    if (size >= offsetof(ibv_device_attr_ex, tso_caps) && attr->device_cap_flags_ex != 0) {
      attr->device_cap_flags_ex |= limits.device_cap_flags;
    }
  });
}

void async_event(ibv_context* context, ibv_async_event* event) {
  if (!AsyncEvents::last_was_real()) return;
  Context& state = Context::of(context);
  state.vendor().async_event(context, event);
  if (!state.ctx.events) return;
  const bool translated = state.ctx.events->translate(*event);
  if (event->event_type != IBV_EVENT_QP_FATAL && event->event_type != IBV_EVENT_QP_REQ_ERR &&
      event->event_type != IBV_EVENT_QP_ACCESS_ERR) {
    return;
  }
  returning_errno([&] {
    state.qp_records.note_fatal(event->element.qp);
    if (translated) QpProxy::of(event->element.qp)->owner->note_fatal();
  });
}

ibv_pd* alloc_pd(ibv_context* context) {
  Context& state = Context::of(context);
  return returning_object([&] {
    Owned<ibv_pd> pd = state.ctx.device.alloc_pd();
    state.note_pd(pd.get());
    return pd.release();
  });
}

int dealloc_pd(ibv_pd* pd) {
  Context& state = Context::of(pd->context);
  if (state.objects.is_in_use(pd)) return errno = EBUSY;
  const uint32_t handle = pd->handle;
  const int error = state.vendor().dealloc_pd(pd);
  if (error == 0) state.forget_pd(pd, handle);
  return error;
}

void free_context(ibv_context* context) {
  Context& state = Context::of(context);
  if (!state.inherited()) returning_errno([&] { state.shut_down(); });
  // The vendor's own clean-up may call verbs.
  state.unhook();
  const auto vendor_free = state.vendor().free_context;
  vendor_freed_context(context);
  vendor_free(context);
}

}  // namespace

void add_device_hooks(DeviceOps& ops) {
  ops.alloc_pd = alloc_pd;
  ops.async_event = async_event;
  ops.dealloc_pd = dealloc_pd;
  ops.free_context = free_context;
  ops.query_device_ex = query_device_ex;
}

}  // namespace verbshim
