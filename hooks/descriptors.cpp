// libibverbs' own read() and ioctl(), which must tell the merging event descriptor from the
// kernel's, and the program's CQs from those that back them.
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sys/ioctl.h>

#include <cstdarg>

#include "common/log.h"
#include "hooks/boundary.h"
#include "hooks/context.h"
#include "hooks/registry.h"

namespace verbshim {
namespace {

ib_uverbs_attr* find_attribute(ib_uverbs_ioctl_hdr& call, uint16_t id) {
  for (ib_uverbs_attr& attribute : std::span(&call.attrs[0], call.num_attrs)) {
    if (attribute.attr_id == id) return &attribute;
  }
  return nullptr;
}

// The attribute in which a create call names the descriptor for the new object's events.
ib_uverbs_attr* event_fd_attribute(ib_uverbs_ioctl_hdr& call) {
  const auto in = [&](uint16_t method, uint16_t id) {
    return call.method_id == method ? find_attribute(call, id) : nullptr;
  };
  switch (call.object_id) {
    case UVERBS_OBJECT_CQ:
      return in(UVERBS_METHOD_CQ_CREATE, UVERBS_ATTR_CREATE_CQ_EVENT_FD);
    case UVERBS_OBJECT_QP:
      return in(UVERBS_METHOD_QP_CREATE, UVERBS_ATTR_CREATE_QP_EVENT_FD);
    case UVERBS_OBJECT_SRQ:
      return in(UVERBS_METHOD_SRQ_CREATE, UVERBS_ATTR_CREATE_SRQ_EVENT_FD);
    case UVERBS_OBJECT_WQ:
      return in(UVERBS_METHOD_WQ_CREATE, UVERBS_ATTR_CREATE_WQ_EVENT_FD);
    default:
      return nullptr;
  }
}

Descriptor allocate_event_fd(int command_fd, uint32_t driver_id) {
  alignas(8) std::array<std::byte, sizeof(ib_uverbs_ioctl_hdr) + sizeof(ib_uverbs_attr)> buffer{};
  auto& call = *reinterpret_cast<ib_uverbs_ioctl_hdr*>(buffer.data());
  call.length = buffer.size();
  call.object_id = UVERBS_OBJECT_ASYNC_EVENT;
  call.method_id = UVERBS_METHOD_ASYNC_EVENT_ALLOC;
  call.num_attrs = 1;
  call.driver_id = driver_id;
  call.attrs[0].attr_id = UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE;
  call.attrs[0].flags = UVERBS_ATTR_F_MANDATORY;
  if (ioctl(command_fd, RDMA_VERBS_IOCTL, &call) != 0) return {};
  return Descriptor(static_cast<int>(call.attrs[0].data_s64));
}

void name_real_fd(int command_fd, const ib_uverbs_ioctl_hdr& call, ib_uverbs_attr& attribute) {
  const auto events = Registry::instance().find_events(static_cast<int>(attribute.data_s64));
  if (!events) return;
  // Events of the plugin's own objects must not make the program's descriptor readable.
  attribute.data_s64 =
      Device::making_hidden_object()
          ? events->fd_for_hidden([&] { return allocate_event_fd(command_fd, call.driver_id); })
          : events->real_fd();
}

// Allocating the descriptor is the last step of opening a context.
void finish_opening(int command_fd, ib_uverbs_attr& allocated) {
  Context* context = Registry::instance().find_by_command_fd(command_fd);
  if (context == nullptr || context->ctx.events) return;
  const int error = returning_errno([&] {
    if (context->may_emulate()) {
      allocated.data_s64 = context->take_over_events(static_cast<int>(allocated.data_s64));
    }
  });
  if (error != 0) {
    log(LogLevel::warn, "%s: nothing is emulated, since the plugin could not set itself up: %s",
        context->ctx.device.name(), strerror(error));
  }
  if (context->ctx.events) return;
  context->unhook();
  vendor_freed_context(context->ctx.device.context());
}

}  // namespace

ssize_t hooked_read(int fd, void* buffer, size_t length) {
  if (length == sizeof(ib_uverbs_async_event_desc)) {
    if (const auto events = Registry::instance().find_events(fd)) {
      return events->read(*static_cast<ib_uverbs_async_event_desc*>(buffer));
    }
  }
  if (length != sizeof(ib_uverbs_comp_event_desc)) return read(fd, buffer, length);
  uint64_t cq_address = 0;
  ssize_t result = read(fd, &cq_address, length);
  if (result < 0 && errno == EIO) result = FallbackEvent::read(fd, cq_address);
  if (result == static_cast<ssize_t>(length)) BackingCq::forward(cq_address);
  if (result > 0) memcpy(buffer, &cq_address, result);
  return result;
}

int hooked_ioctl(int fd, unsigned long request, ...) {
  va_list arguments;
  va_start(arguments, request);
  void* argument = va_arg(arguments, void*);
  va_end(arguments);
  if (request != RDMA_VERBS_IOCTL) return ioctl(fd, request, argument);

  auto& call = *static_cast<ib_uverbs_ioctl_hdr*>(argument);
  if (ib_uverbs_attr* attribute = event_fd_attribute(call)) name_real_fd(fd, call, *attribute);
  const int result = ioctl(fd, request, argument);
  if (result == 0 && call.object_id == UVERBS_OBJECT_ASYNC_EVENT &&
      call.method_id == UVERBS_METHOD_ASYNC_EVENT_ALLOC) {
    if (auto* allocated = find_attribute(call, UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE)) {
      finish_opening(fd, *allocated);
    }
  }
  return result;
}

}  // namespace verbshim
