// With rd on, the plugin notes where each address handle leads. iWARP gets stand-ins for them.
#include "common/log.h"
#include "hooks/boundary.h"
#include "hooks/context.h"

namespace verbshim {
namespace {

ibv_ah* make_stand_in(Context& state, ibv_pd* pd, const Path& path) {
  auto ah = std::make_unique<ibv_ah>(ibv_ah{pd->context, pd, kProxyHandle});
  state.addresses.add(ah.get(), path);
  return ah.release();
}

// The device refuses an address that it cannot reach, although a standby may.
ibv_ah* create_on_device(Context& state, ibv_pd* pd, const ibv_ah_attr& attr) {
  const Device& device = state.ctx.device;
  Owned<ibv_ah> ah;
  try {
    ah = device.create_ah(pd, attr);
  } catch (const std::system_error&) {
    const std::shared_ptr<Pool> pool = state.pool.existing();
    const Path path = resolve_path(device, attr);
    if (!pool || path.refusal != nullptr || !pool->has_other_paths(path.route)) throw;
    return make_stand_in(state, pd, path);
  }
  state.addresses.add(ah.get(), resolve_path(device, attr));
  return ah.release();
}

ibv_ah* create_ah(ibv_pd* pd, ibv_ah_attr* attr) {
  Context& state = Context::of(pd->context);
  const Device& device = state.ctx.device;
  return returning_object([&] {
    if (!device.is_iwarp()) return create_on_device(state, pd, *attr);
    const Path path = resolve_path(device, *attr);
    if (path.refusal != nullptr) {
      log(LogLevel::error, "%s: cannot use this address: %s", device.name(), path.refusal);
      fail(EHOSTUNREACH);
    }
    return make_stand_in(state, pd, path);
  });
}

int destroy_ah(ibv_ah* ah) {
  Context& state = Context::of(ah->context);
  if (!state.inherited()) state.addresses.remove(ah);
  if (ah->handle != kProxyHandle) return state.vendor().destroy_ah(ah);
  delete ah;
  return 0;
}

}  // namespace

void add_ah_hooks(DeviceOps& ops) {
  ops.create_ah = create_ah;
  ops.destroy_ah = destroy_ah;
}

}  // namespace verbshim
