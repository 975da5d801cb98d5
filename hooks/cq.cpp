#include "hooks/boundary.h"
#include "hooks/context.h"

namespace verbshim {
namespace {

ibv_cq* make_proxy(Context& state, int entries, ibv_comp_channel* channel, int vector) {
  state.begin_emulating();
  return state.cqs.make_proxy(entries, channel, vector);
}

ibv_cq* noted(Context& state, ibv_cq* cq, const CqOrigin& origin) {
  Owned<ibv_cq> owner(cq, {state.vendor().destroy_cq});
  state.cqs.note(cq, origin);
  return owner.release();
}

// Some providers that can resize use a CQ's size field as their ring's, so it must stay theirs.
bool resizes_only_proxies(const Context& state) {
  return state.ctx.options.cq_resize == Emulation::always;
}

ibv_cq* create_cq(ibv_context* context, int entries, ibv_comp_channel* channel, int vector) {
  Context& state = Context::of(context);
  return returning_object([&] {
    if (resizes_only_proxies(state)) return make_proxy(state, entries, channel, vector);
    return noted(state, check(state.vendor().create_cq(context, entries, channel, vector)),
                 {.vector = vector});
  });
}

CqOrigin origin_of(const ibv_cq_init_attr_ex& attr) {
  const bool single_threaded = (attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS) != 0 &&
                               (attr.flags & IBV_CREATE_CQ_ATTR_SINGLE_THREADED) != 0;
  // A parent domain may hold a thread domain.
  return {.vector = static_cast<int>(attr.comp_vector),
          .extended = true,
          .has_device_fields = (attr.wc_flags & ~uint64_t{IBV_WC_STANDARD_FLAGS}) != 0,
          .may_skip_locks = single_threaded || (attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_PD) != 0};
}

ibv_cq* create_extended(Context& state, ibv_cq_init_attr_ex& attr) {
  const Emulation& setting = state.ctx.options.cq_ex;
  const auto entries = static_cast<int>(attr.cqe);  // irdma overwrites the field.
  const bool can_serve = CqProxy::can_serve(attr);
  const bool forced =
      setting == Emulation::always || (setting != Emulation::off && resizes_only_proxies(state));
  if (!forced || !can_serve) {
    if (ibv_cq_ex* cq = state.vendor().create_cq_ex(state.ctx.device.context(), &attr)) {
      return noted(state, ibv_cq_ex_to_cq(cq), origin_of(attr));
    }
    // If the arguments are at fault, the plain verb says so again.
    const int error = errno;
    const auto is_native = [error] { return !means_unsupported(error) && error != EINVAL; };
    if (!can_serve || !state.emulates(setting, is_native)) fail(error);
  }
  ibv_cq* cq = make_proxy(state, entries, attr.channel, static_cast<int>(attr.comp_vector));
  state.announce(setting, "ibv_create_cq_ex");
  return cq;
}

ibv_cq_ex* create_cq_ex(ibv_context* context, ibv_cq_init_attr_ex* attr) {
  return reinterpret_cast<ibv_cq_ex*>(
      returning_object([&] { return create_extended(Context::of(context), *attr); }));
}

int resize_cq(ibv_cq* cq, int entries) {
  Context& state = Context::of(cq->context);
  const Emulation& setting = state.ctx.options.cq_resize;
  return returning_errno([&] {
    if (setting != Emulation::always || CqProxy::of(cq) == nullptr) {
      const int error = state.cqs.resize_by_device(cq, entries);
      if (!means_unsupported(error)) return check(error);
      if (!state.emulates(setting, [] { return false; })) fail(error);
    }
    state.begin_emulating();
    if (state.cqs.resize_in_software(cq, entries)) state.begin_pacing();
    state.announce(setting, "ibv_resize_cq");
  });
}

int modify_cq(ibv_cq* cq, ibv_modify_cq_attr* attr) {
  const Context& state = Context::of(cq->context);
  ibv_cq* real = CqProxy::real_of(cq);
  const ShadowCq* shadow = state.cqs.find(real->handle);
  GrowableCq* growable = shadow != nullptr ? shadow->growable() : nullptr;
  return growable != nullptr ? growable->moderate(attr) : state.vendor().modify_cq(real, attr);
}

int destroy_cq(ibv_cq* cq) {
  return returning_errno([&] { Context::of(cq->context).cqs.destroy(cq); });
}

ibv_wq* create_wq(ibv_context* context, ibv_wq_init_attr* attr) {
  const RealCqIn swap(attr->cq);
  return Context::of(context).vendor().create_wq(context, attr);
}

[[gnu::always_inline]] inline int poll_real(ibv_cq* cq, int count, ibv_wc* wc) {
  const Context& state = Context::of(cq->context);
  ShadowCq* shadow = state.cqs.find(cq->handle);
  return shadow != nullptr ? shadow->poll(cq, count, wc) : state.vendor().poll_cq(cq, count, wc);
}

[[gnu::noinline]] int poll_high_handle(ibv_cq* cq, int count, ibv_wc* wc) {
  if (const CqProxy* proxy = CqProxy::of(cq)) {
    return proxy->poll.load(std::memory_order_relaxed)(proxy->real, count, wc);
  }
  return poll_real(cq, count, wc);
}

int poll_cq(ibv_cq* cq, int count, ibv_wc* wc) {
  if (cq->handle >= CqTable::kFirstSlots) [[unlikely]] {
    return poll_high_handle(cq, count, wc);
  }
  return poll_real(cq, count, wc);
}

[[gnu::noinline]] int arm_shadow(ShadowCq& shadow, int solicited_only) {
  return returning_errno([&] { check(shadow.arm(solicited_only != 0)); });
}

int req_notify_cq(ibv_cq* cq, int solicited_only) {
  const Context& state = Context::of(cq->context);
  ibv_cq* real = CqProxy::real_of(cq);
  ShadowCq* shadow = state.cqs.find(real->handle);
  return shadow != nullptr ? arm_shadow(*shadow, solicited_only)
                           : state.vendor().req_notify_cq(real, solicited_only);
}

void cq_event(ibv_cq* cq) {
  const Context& state = Context::of(cq->context);
  if (ShadowCq* shadow = state.cqs.find(CqProxy::real_of(cq)->handle)) shadow->note_event();
  if (!BackingCq::last_event_was_forwarded()) state.vendor().cq_event(cq);
}

}  // namespace

void add_cq_hooks(DeviceOps& ops) {
  ops.create_cq = create_cq;
  ops.create_cq_ex = create_cq_ex;
  ops.destroy_cq = destroy_cq;
  ops.resize_cq = resize_cq;
}

void add_cq_data_hooks(DeviceOps& ops) {
  ops.cq_event = cq_event;
  ops.create_wq = create_wq;
  ops.modify_cq = modify_cq;
  ops.poll_cq = poll_cq;
  ops.req_notify_cq = req_notify_cq;
}

}  // namespace verbshim
