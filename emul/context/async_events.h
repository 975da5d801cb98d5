#pragma once

#include <rdma/ib_user_verbs.h>

#include <deque>
#include <unordered_map>

#include "common/descriptor.h"
#include "common/lock.h"
#include "emul/device/device.h"

namespace verbshim {

// Merges the plugin's asynchronous events with the device's, behind one descriptor and no thread.
class AsyncEvents {
 public:
  // Takes the kernel's event descriptor out of the program's sight; the caller still closes it.
  AsyncEvents(const Device& device, int real_fd);

  // An epoll descriptor, readable while either kind of event waits.
  [[nodiscard]] int visible_fd() const { return visible_.get(); }
  [[nodiscard]] int real_fd() const { return real_fd_; }

  // A second kernel descriptor, which nobody reads, if `allocate` can make one.
  template <typename Allocate>
  int fd_for_hidden(Allocate allocate) {
    const Guard guard(lock_);
    if (!unread_) unread_ = allocate();
    return unread_ ? unread_.get() : real_fd_;
  }

  void raise(ibv_event_type type, void* element);

  // Behaves as read() on the kernel's descriptor, and is a cancellation point as that is.
  ssize_t read(ib_uverbs_async_event_desc& event);
  // Whether the event that this thread read last came from the kernel.
  static bool last_was_real();

  // From now on the events of `real`, a queue pair or CQ with `proxy` as its context field, are
  // shown as those of `proxy`.
  void add_proxy(const void* real, void* proxy);
  void remove_proxy(const void* real, const void* proxy);
  // Returns whether the event was rewritten, and so acknowledged to the device.
  bool translate(ibv_async_event& event);

  // Drops an object's unread events and waits until those that were read are acknowledged.
  void retire(ibv_qp& qp) { retire(&qp, qp.mutex, qp.cond, qp.events_completed); }
  void retire(ibv_srq& srq) { retire(&srq, srq.mutex, srq.cond, srq.events_completed); }
  void retire(ibv_cq& cq) { retire(&cq, cq.mutex, cq.cond, cq.async_events_completed); }
  // Closing a context does not wait for the program.
  void stop_waiting_for_acknowledgements() { closing_ = true; }

 private:
  bool take_own(ib_uverbs_async_event_desc& event);
  template <typename Object>
  bool translate(ibv_async_event& event, Object*& element, const void* context_field);
  bool swallow(const ib_uverbs_async_event_desc& event);
  void retire(const void* element, pthread_mutex_t& mutex, pthread_cond_t& changed,
              uint32_t& acknowledged);

  const Device& device_;
  int real_fd_;
  Descriptor own_;  // An eventfd, readable while `queue_` is not empty.
  Descriptor visible_;
  bool closing_ = false;  // Only the thread that closes the context uses it.

  Lock lock_;  // A leaf. Guards what follows.
  Descriptor unread_;
  std::deque<ib_uverbs_async_event_desc> queue_;
  std::unordered_map<const void*, uint32_t> reported_;
  std::unordered_map<const void*, void*> proxies_;
};

}  // namespace verbshim
