// Async events and completion channels, which the real libibverbs reads from descriptors.

#include <rdma/ib_user_verbs.h>
#include <unistd.h>

#include "tests/sim/objects.h"

namespace sim {

static_assert(sizeof(ib_uverbs_async_event_desc) == 16 && sizeof(ib_uverbs_comp_event_desc) == 8);

void raise(ibv_context* context, const void* object, ibv_event_type type) {
  const ib_uverbs_async_event_desc event{reinterpret_cast<uintptr_t>(object), type, 0};
  state_of(context).async_events.write(&event);
}

void raise(Qp& qp, ibv_event_type type) {
  ++qp.async_events;
  raise(qp.qp_base.context, &qp, type);
}

void await_acknowledgements(pthread_mutex_t& mutex, pthread_cond_t& changed,
                            const uint32_t& acknowledged, uint32_t reported) {
  pthread_mutex_lock(&mutex);
  while (acknowledged < reported) pthread_cond_wait(&changed, &mutex);
  if (acknowledged > reported) die("more events were acknowledged than reported: destroy hangs");
  pthread_mutex_unlock(&mutex);
}

SIM_EXPORT ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  const Lock lock(context);
  if (fails("create_comp_channel")) return nullptr;
  auto channel = std::make_unique<Channel>();
  channel->context = context;
  channel->fd =
      network().personality.is_removable ? channel->events.open_terminal() : channel->events.open();
  if (channel->fd < 0) return nullptr;
  ++host_of(context).usage.channels;
  host_of(context).channels.push_back(channel.get());
  return channel.release();
}

SIM_EXPORT int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  pthread_mutex_lock(&channel->context->mutex);
  const bool busy = channel->refcnt != 0;
  pthread_mutex_unlock(&channel->context->mutex);
  if (busy) return EBUSY;
  const Lock lock(channel->context);
  --host_of(channel->context).usage.channels;
  std::erase(host_of(channel->context).channels, channel);
  close(channel->fd);
  delete static_cast<Channel*>(channel);
  return 0;
}

}  // namespace sim
