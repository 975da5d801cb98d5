#include "hooks/boundary.h"
#include "hooks/context.h"

namespace verbshim {
namespace {

int with_spare(Context& state, int entries, const ibv_comp_channel* channel) {
  if (channel == nullptr) return entries;
  state.features();
  return CompletionQueue::with_spare(state.host.device, entries);
}

ibv_cq* create_cq(ibv_context* context, int entries, ibv_comp_channel* channel, int vector) {
  Context& state = Context::of(context);
  return returning_object([&] {
    return check(
        state.vendor().create_cq(context, with_spare(state, entries, channel), channel, vector));
  });
}

ibv_cq_ex* create_cq_ex(ibv_context* context, ibv_cq_init_attr_ex* attr) {
  Context& state = Context::of(context);
  return returning_object([&] {
    // The program's struct may be shorter than ours, so it is changed in place and put back.
    const uint32_t asked = attr->cqe;
    attr->cqe = with_spare(state, static_cast<int>(asked), attr->channel);
    ibv_cq_ex* cq = state.vendor().create_cq_ex(context, attr);
    attr->cqe = asked;
    Owned<ibv_cq> owner(ibv_cq_ex_to_cq(check(cq)), {&state.vendor()});
    state.cqs.note_extended(cq);
    return reinterpret_cast<ibv_cq_ex*>(owner.release());
  });
}

int resize_cq(ibv_cq* cq, int entries) {
  Context& state = Context::of(cq->context);
  return returning_errno([&] {
    entries = with_spare(state, entries, cq->channel);
    ShadowCq* shadow = state.cqs.find(cq->handle);
    check(shadow != nullptr ? shadow->resize(entries) : state.vendor().resize_cq(cq, entries));
  });
}

int destroy_cq(ibv_cq* cq) {
  return returning_errno([&] { Context::of(cq->context).cqs.destroy(cq); });
}

int poll_cq(ibv_cq* cq, int count, ibv_wc* wc) {
  const Context& state = Context::of(cq->context);
  ShadowCq* shadow = state.cqs.find(cq->handle);
  return shadow != nullptr ? shadow->poll(cq, count, wc) : state.vendor().poll_cq(cq, count, wc);
}

[[gnu::noinline]] int arm_shadow(ShadowCq& shadow, int solicited_only) {
  return returning_errno([&] { check(shadow.arm(solicited_only != 0)); });
}

int req_notify_cq(ibv_cq* cq, int solicited_only) {
  const Context& state = Context::of(cq->context);
  ShadowCq* shadow = state.cqs.find(cq->handle);
  return shadow != nullptr ? arm_shadow(*shadow, solicited_only)
                           : state.vendor().req_notify_cq(cq, solicited_only);
}

void cq_event(ibv_cq* cq) {
  const Context& state = Context::of(cq->context);
  if (ShadowCq* shadow = state.cqs.find(cq->handle)) shadow->note_event();
  state.vendor().cq_event(cq);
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
  ops.poll_cq = poll_cq;
  ops.req_notify_cq = req_notify_cq;
}

}  // namespace verbshim
