// With rd on, the plugin notes where each address handle leads. iWARP gets stand-ins for them.
#include "common/log.h"
#include "hooks/boundary.h"
#include "hooks/context.h"

namespace verbshim {
namespace {

ibv_ah* create_ah(ibv_pd* pd, ibv_ah_attr* attr) {
  Context& state = Context::of(pd->context);
  const Device& device = state.ctx.device;
  return returning_object([&] {
    if (!device.is_iwarp()) {
      Owned<ibv_ah> ah = device.create_ah(pd, *attr);
      state.addresses.add(ah.get(), resolve_path(device, *attr));
      return ah.release();
    }
    const Path path = resolve_path(device, *attr);
    if (path.refusal != nullptr) {
      log(LogLevel::error, "%s: cannot use this address: %s", device.name(), path.refusal);
      fail(EHOSTUNREACH);
    }
    auto ah = std::make_unique<ibv_ah>(ibv_ah{pd->context, pd, kProxyHandle});
    state.addresses.add(ah.get(), path);
    return ah.release();
  });
}

int destroy_ah(ibv_ah* ah) {
  Context& state = Context::of(ah->context);
  if (!state.inherited()) state.addresses.remove(ah);
  if (!state.ctx.device.is_iwarp()) return state.vendor().destroy_ah(ah);
  delete ah;
  return 0;
}

}  // namespace

void add_ah_hooks(DeviceOps& ops) {
  ops.create_ah = create_ah;
  ops.destroy_ah = destroy_ah;
}

}  // namespace verbshim
