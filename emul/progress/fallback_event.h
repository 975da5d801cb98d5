#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <memory>

#include "common/scope.h"

namespace verbshim {

// One CQ's completion event, kept in software. Once the kernel has removed a device, reading its
// completion channels fails, and ibv_get_cq_event() is served from here. process_lock() guards the
// lists of a channel's CQs, and the flags are atomic.
class FallbackEvent : NonCopyable {
 public:
  // The CQ has a channel.
  explicit FallbackEvent(ibv_cq* cq);
  ~FallbackEvent();

  // An event is due. Returns whether the channel is known to be dead.
  bool raise();
  // The program has read an event of the CQ's.
  void clear() { is_due_ = false; }

  // In place of a read() of a channel that has failed with EIO, and with the same results.
  static ssize_t read(int channel_fd, uint64_t& cq_address);

 private:
  struct Channel;

  ibv_cq* const cq_;
  const int channel_fd_;
  std::shared_ptr<Channel> channel_;
  std::atomic<bool> is_due_{false};
};

}  // namespace verbshim
