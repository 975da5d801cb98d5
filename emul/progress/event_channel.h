#pragma once

#include <unordered_map>

#include "emul/device/device.h"
#include "emul/progress/reactor.h"

namespace verbshim {

// Owns the completion channel of internal CQs, and which of them have fired. Engines may share one,
// so that they need no descriptor each. `lock_` guards the table, and follows the engines' locks.
class EventChannel {
 public:
  EventChannel(const Device& on, Reactor& reactor)
      : device(on), channel_(on.create_channel()), reactor_(reactor) {}

  const Device& device;

  [[nodiscard]] ibv_comp_channel* get() const { return channel_.get(); }

  // A CQ is added before it is first armed, and removed before it is destroyed.
  void add(ibv_cq* cq, Watcher& owner) {
    const Guard guard(lock_);
    cqs_[cq] = {&owner, false};
  }
  void remove(ibv_cq* cq) {
    const Guard guard(lock_);
    cqs_.erase(cq);
  }
  // Reads the events that have come, and wakes their owners, except for `reader`.
  void read(const Watcher& reader) {
    const Guard guard(lock_);
    ibv_cq* cq = nullptr;
    if (is_dead_) return;
    for (void* context = nullptr; ibv_get_cq_event(get(), &cq, &context) == 0;) {
      ibv_ack_cq_events(cq, 1);
      const auto found = cqs_.find(cq);
      if (found == cqs_.end()) continue;
      found->second.has_fired = true;
      if (found->second.owner != &reader) reactor_.wake(*found->second.owner);
    }
    // The channel of a device that has been removed is always ready, and never gives an event.
    is_dead_ = errno == EIO;
    if (is_dead_) reactor_.unwatch(get()->fd);
  }
  // Whether an event of the CQ's has been read since the last call.
  bool has_fired(ibv_cq* cq) {
    const Guard guard(lock_);
    const auto found = cqs_.find(cq);
    return found != cqs_.end() && std::exchange(found->second.has_fired, false);
  }

 private:
  struct Entry {
    Watcher* owner;
    bool has_fired;
  };

  const Owned<ibv_comp_channel> channel_;
  Reactor& reactor_;
  Lock lock_;
  std::unordered_map<ibv_cq*, Entry> cqs_;
  bool is_dead_ = false;
};

}  // namespace verbshim
