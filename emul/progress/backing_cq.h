#pragma once

#include "emul/context/device_context.h"

namespace verbshim {

// Owns a real CQ that holds completions for one of the program's. It reports on the program's
// channel, and its events are shown as those of the program's CQ.
class BackingCq : NonCopyable {
 public:
  // `visible` has its channel set, and outlives this.
  BackingCq(DeviceContext& ctx, ibv_cq& visible, int entries, int vector);
  ~BackingCq();

  [[nodiscard]] ibv_cq* get() const { return cq_.get(); }
  // Throws if the device refuses. Otherwise waits, as ibv_destroy_cq() does, until the program has
  // acknowledged the events that it got.
  void destroy();

  // Takes the eight bytes that libibverbs has just read, which may be a completion event. If that
  // is a backing CQ's, it is acknowledged and made to name the program's CQ.
  static void forward(uint64_t& cq_address);
  // Whether that happened to this thread's last event.
  static bool last_event_was_forwarded();

 private:
  void unlist();

  DeviceContext& ctx_;
  ibv_cq& visible_;
  Owned<ibv_cq> cq_;
  ibv_cq* const address_;   // Only a lookup key once the CQ is destroyed.
  uint32_t forwarded_ = 0;  // process_lock() guards it.
};

}  // namespace verbshim
