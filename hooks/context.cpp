#include "hooks/context.h"

#include "common/log.h"

namespace verbshim {
namespace {

DeviceOps control_hooks(const Options& options) {
  DeviceOps ops;
  if (options.rd != RdMode::off) add_ah_hooks(ops);
  add_device_hooks(ops);
  add_mr_hooks(ops);
  add_cq_hooks(ops);
  add_srq_hooks(ops);
  add_qp_hooks(ops);
  add_qp_creation_hooks(ops);
  add_xrcd_hooks(ops);
  return ops;
}

DeviceOps data_hooks() {
  DeviceOps ops;
  add_cq_data_hooks(ops);
  add_srq_data_hooks(ops);
  add_qp_data_hooks(ops);
  return ops;
}

// A program that picks XRC by itself must not be led where it cannot work. On InfiniBand the
// pool has run only on a model, and on iWARP such programs use rdma_cm, whose kernel half wants
// real queue pairs.
bool pool_suits(const Device& device) {
  ibv_port_attr port{};
  return !device.is_iwarp() && ibv_query_port(device.context(), 1, &port) == 0 &&
         port.link_layer == IBV_LINK_LAYER_ETHERNET;
}

}  // namespace

Context::Context(const Platform& provider, ibv_context* context, Options options)
    : ctx(context, DeviceOps::unsupported(), std::move(options)), platform(provider) {}

void Context::set_ops(const DeviceOps& ops) {
  ibv_context* context = ctx.device.context();
  platform.set_ops(context, ops);
  auto* const self = reinterpret_cast<void* (*)()>(this);
  if (context->ops._compat_async_event != self) context->ops._compat_async_event = self;
}

void Context::adopt(const DeviceOps& vendor_ops) {
  ctx.device.ops.adopt(vendor_ops);
  posts_sends_ = posts_sends_ || vendor_ops.post_send != nullptr;
  has_every_op_ =
      has_every_op_ || (vendor_ops.create_cq_ex != nullptr && vendor_ops.create_qp_ex != nullptr &&
                        vendor_ops.resize_cq != nullptr && vendor_ops.query_qp != nullptr);
  set_ops(control_hooks(ctx.options));
  if (emulating_) set_ops(data_hooks());
}

void Context::unhook() { platform.set_ops(ctx.device.context(), vendor()); }

bool Context::may_emulate() {
  ctx.device.query();
  if (ctx.options.any_is(Emulation::always) || ctx.options.rd != RdMode::off) return true;
  // A device that reports all of this has never been seen to lack a verb.
  const bool is_complete = has_every_op_ && ctx.capabilities.reports_srq() &&
                           (ctx.device.limits().device_cap_flags & IBV_DEVICE_XRC) != 0;
  return has_rc() && !is_complete;
}

// libibverbs sets this field once the vendor has returned the context.
bool Context::is_open() const { return ctx.device.context()->ops._compat_query_device != nullptr; }

const Context::Features& Context::features() {
  const Guard guard(setup_);
  if (features_) return *features_;
  ctx.device.query();
  const Options& options = ctx.options;
  const auto decide = [&](Emulation setting, bool is_native) {
    return setting == Emulation::always ||
           (setting == Emulation::automatic && !is_native && has_rc());
  };
  const bool rd = options.rd == RdMode::require || (options.rd == RdMode::prefer && has_rc());
  const bool has_xrc = (ctx.device.limits().device_cap_flags & IBV_DEVICE_XRC) != 0;
  // Only an emulated SRQ can serve an RD queue pair, and nothing tells in advance which one will.
  return features_.emplace(
      Features{.srq = decide(options.srq, ctx.capabilities.reports_srq() && !rd),
               .xrc = decide(options.xrc, has_xrc || !pool_suits(ctx.device)),
               .rd = rd});
}

void Context::announce(const Emulation& setting, const char* verb) {
  const Guard guard(setup_);
  if (std::ranges::find(announced_, &setting) != announced_.end()) return;
  announced_.push_back(&setting);
  log(LogLevel::info, "%s: emulating %s", ctx.device.name(), verb);
}

int Context::take_over_events(int real_fd) {
  auto events = std::make_shared<AsyncEvents>(ctx.device, real_fd);
  log(LogLevel::debug, "%s: hooked", ctx.device.name());
  const Guard guard(process_lock());  // The Registry reads the field under it.
  ctx.events = std::move(events);
  return ctx.events->visible_fd();
}

void Context::begin_emulating() {
  features();
  const Guard guard(setup_);
  if (emulating_) return;
  // Only where an old kernel gave out the descriptor after the vendor had set its ops.
  ibv_context* context = ctx.device.context();
  if (!ctx.events) context->async_fd = take_over_events(context->async_fd);
  set_ops(data_hooks());
  emulating_ = true;
}

void Context::begin_pacing() {
  const Guard guard(setup_);
  if (std::exchange(pacing_, true)) return;
  DeviceOps ops;
  add_paced_data_hooks(ops);
  set_ops(ops);
}

XrcDomain& Context::domain(ibv_xrcd* xrcd) const {
  if (xrcd == nullptr || xrcd->context != ctx.device.context()) fail(EINVAL);
  return XrcDomain::of(xrcd);
}

void Context::note_pd(ibv_pd* pd) {
  const Guard guard(pds_lock_);
  pds_[pd->handle] = pd;
}

void Context::forget_pd(const ibv_pd* pd, uint32_t handle) {
  const Guard guard(pds_lock_);
  if (const auto found = pds_.find(handle); found != pds_.end() && found->second == pd) {
    pds_.erase(found);
  }
}

// A parent domain has the handle of the one inside it. Its own verb cannot be hooked, since ionic
// knows its contexts by that entry point.
ibv_pd* Context::without_parent(ibv_pd* pd) {
  const Guard guard(pds_lock_);
  const auto found = pds_.find(pd->handle);
  return found != pds_.end() ? found->second : pd;
}

void Context::shut_down() {
  if (ctx.events) ctx.events->stop_waiting_for_acknowledgements();
  objects.clear();
  qp_records.clear();
  cqs.clear();
}

}  // namespace verbshim
