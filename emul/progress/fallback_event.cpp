#include "emul/progress/fallback_event.h"

#include <sys/eventfd.h>

#include <map>
#include <vector>

#include "common/descriptor.h"
#include "common/lock.h"

namespace verbshim {

struct FallbackEvent::Channel {
  // By the kernel's descriptor.
  using Table = std::map<int, std::weak_ptr<Channel>>;

  // Returns null if no event is due.
  ibv_cq* take_event() {
    const Guard guard(process_lock());
    for (FallbackEvent* event : events) {
      if (!event->is_due_.exchange(false)) continue;
      // The program will acknowledge an event that the kernel has not counted.
      pthread_mutex_lock(&event->cq_->mutex);
      --event->cq_->comp_events_completed;
      pthread_mutex_unlock(&event->cq_->mutex);
      return event->cq_;
    }
    return nullptr;
  }

  Descriptor wakeups{eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE)};
  std::atomic<bool> is_dead{false};
  std::vector<FallbackEvent*> events;
};

FallbackEvent::FallbackEvent(ibv_cq* cq) : cq_(cq), channel_fd_(cq->channel->fd) {
  auto& table = process_instance<Channel::Table>();
  const Guard guard(process_lock());
  std::weak_ptr<Channel>& known = table[channel_fd_];
  channel_ = known.lock();
  if (!channel_) known = channel_ = std::make_shared<Channel>();
  channel_->events.push_back(this);
}

FallbackEvent::~FallbackEvent() {
  auto& table = process_instance<Channel::Table>();
  const Guard guard(process_lock());
  std::erase(channel_->events, this);
  if (channel_->events.empty()) table.erase(channel_fd_);
}

bool FallbackEvent::raise() {
  is_due_ = true;
  if (!channel_->is_dead) return false;
  eventfd_write(channel_->wakeups.get(), 1);
  return true;
}

ssize_t FallbackEvent::read(int channel_fd, uint64_t& cq_address) {
  std::shared_ptr<Channel> channel;
  attempt([&] {
    auto& table = process_instance<Channel::Table>();
    const Guard guard(process_lock());
    if (const auto found = table.find(channel_fd); found != table.end())
      channel = found->second.lock();
  });
  if (!channel) return errno = EIO, -1;
  channel->is_dead = true;
  for (;;) {
    if (const ibv_cq* cq = channel->take_event()) {
      cq_address = reinterpret_cast<uintptr_t>(cq);
      return sizeof(cq_address);
    }
    if ((fcntl(channel_fd, F_GETFL) & O_NONBLOCK) != 0) return errno = EAGAIN, -1;
    // Signals and cancellation act on this read as they would on the kernel's.
    eventfd_t ignored = 0;
    if (eventfd_read(channel->wakeups.get(), &ignored) != 0) return -1;
  }
}

}  // namespace verbshim
