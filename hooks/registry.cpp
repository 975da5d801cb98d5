#include "hooks/registry.h"

#include "common/log.h"
#include "common/settings/plugin_settings.h"
#include "hooks/boundary.h"
#include "hooks/context.h"

namespace verbshim {

Registry& Registry::instance() {
  // Never destroyed: other threads may still use verbs while the process exits.
  static auto* const registry = new Registry;
  return *registry;
}

Context& Registry::add(std::unique_ptr<Context> context) {
  const Guard guard(process_lock());
  const ibv_context* key = context->ctx.device.context();
  by_command_fd_[key->cmd_fd] = key;
  auto& place = contexts_[key];
  place = std::move(context);
  return *place;
}

std::unique_ptr<Context> Registry::remove(const ibv_context* context) {
  const Guard guard(process_lock());
  std::erase_if(by_command_fd_, [context](const auto& each) { return each.second == context; });
  auto node = contexts_.extract(context);
  return node ? std::move(node.mapped()) : nullptr;
}

Context* Registry::find(const ibv_context* context) {
  const Guard guard(process_lock());
  const auto found = contexts_.find(context);
  return found != contexts_.end() ? found->second.get() : nullptr;
}

Context* Registry::find_by_command_fd(int fd) {
  const Guard guard(process_lock());
  const auto key = by_command_fd_.find(fd);
  const auto found = key != by_command_fd_.end() ? contexts_.find(key->second) : contexts_.end();
  return found != contexts_.end() ? found->second.get() : nullptr;
}

void Registry::note_unhooked(int command_fd) {
  const Guard guard(process_lock());
  by_command_fd_.erase(command_fd);
}

std::shared_ptr<AsyncEvents> Registry::find_events(int visible_fd) {
  const Guard guard(process_lock());
  for (const auto& [key, context] : contexts_) {
    if (const auto& events = context->ctx.events; events && events->visible_fd() == visible_fd)
      return events;
  }
  return nullptr;
}

void vendor_will_set_ops(ibv_context* context) noexcept {
  const Context* known = Registry::instance().find(context);
  if (known != nullptr && !known->is_behind(context)) Registry::instance().remove(context);
}

void vendor_set_ops(const Platform& platform, ibv_context* context, const DeviceOps& ops) noexcept {
  const int saved_errno = errno;
  Context* state = nullptr;
  const int error = returning_errno([&] {
    if (DeviceOps* standby = StandbyDevice::ops_being_collected()) {
      standby->adopt(ops);
      return Registry::instance().note_unhooked(context->cmd_fd);
    }
    state = Registry::instance().find(context);
    if (state != nullptr) return state->adopt(ops);
    Options options = load_options(context->device->name);
    // A table without the basic verbs is a late addition to a context that was left alone.
    const bool wanted = options.any_is(Emulation::automatic) || options.any_is(Emulation::always) ||
                        options.rd != RdMode::off;
    if (ops.create_qp == nullptr || !wanted) {
      return Registry::instance().note_unhooked(context->cmd_fd);
    }
    state =
        &Registry::instance().add(std::make_unique<Context>(platform, context, std::move(options)));
    // Newer kernels give out the descriptor later, which the ioctl hook sees.
    if (context->async_fd >= 0) context->async_fd = state->take_over_events(context->async_fd);
    state->adopt(ops);
  });
  if (error != 0) {
    log(LogLevel::warn, "%s: nothing is emulated, since the plugin could not set itself up: %s",
        context->device->name, strerror(error));
    if (state != nullptr) vendor_freed_context(context);
  }
  errno = saved_errno;
}

void vendor_freed_context(ibv_context* context) noexcept {
  std::unique_ptr<Context> state = Registry::instance().remove(context);
  if (!state) return;
  if (state->ctx.events) context->async_fd = state->ctx.events->real_fd();
  // A child shares the parent's kernel objects, and must not destroy them.
  if (state->inherited()) {
    [[maybe_unused]] const Context* abandoned = state.release();
  }
}

}  // namespace verbshim
