// Async events and completion channels, which the real libibverbs reads from descriptors.

#include <fcntl.h>
#include <rdma/ib_user_verbs.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cstring>
#include <string>

#include "tests/sim/objects.h"

namespace sim {

static_assert(sizeof(ib_uverbs_async_event_desc) == 16 && sizeof(ib_uverbs_comp_event_desc) == 8);

EventPipe::~EventPipe() {
  if (writer_ >= 0) close(writer_);
}

int EventPipe::open() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return -1;
  writer_ = ends[1];
  fcntl(writer_, F_SETFL, O_NONBLOCK);
  return ends[0];
}

void EventPipe::write(const void* record) const {
  // This library also stands in for librdmacm, whose calls of write() go through the plugin.
  const iovec whole{const_cast<void*>(record), record_size_};
  if (writev(writer_, &whole, 1) < 0) die("thousands of events were left unread");
}

uint32_t EventPipe::withdraw(const void* object) const {
  // The program's end may be a blocking one, so read through another.
  const std::string path = "/proc/self/fd/" + std::to_string(writer_);
  const int reader = ::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  if (reader < 0) die("cannot reopen an event pipe");
  std::vector<std::array<uint64_t, 2>> kept;
  uint32_t withdrawn = 0;
  for (std::array<uint64_t, 2> record{}; read(reader, record.data(), record_size_) > 0;) {
    if (record[0] == reinterpret_cast<uintptr_t>(object)) {
      ++withdrawn;
    } else {
      kept.push_back(record);
    }
  }
  for (const auto& record : kept) write(record.data());
  close(reader);
  return withdrawn;
}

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
  channel->fd = channel->events.open();
  if (channel->fd < 0) return nullptr;
  ++host_of(context).usage.channels;
  return channel.release();
}

SIM_EXPORT int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  pthread_mutex_lock(&channel->context->mutex);
  const bool busy = channel->refcnt != 0;
  pthread_mutex_unlock(&channel->context->mutex);
  if (busy) return EBUSY;
  const Lock lock(channel->context);
  --host_of(channel->context).usage.channels;
  close(channel->fd);
  delete static_cast<Channel*>(channel);
  return 0;
}

}  // namespace sim
