#pragma once

#include "emul/context/device_context.h"
#include "emul/progress/fallback_event.h"
#include "emul/progress/reactor.h"

namespace verbshim {

// Makes a real, solicited completion on one of the program's CQs, by a message over a loopback
// connection. That is the only way to make the CQ's channel readable. If the connection is
// missing or broken, the background thread makes one, or else flushes a receive, so that the data
// path never sleeps.
class CqNotifier final : private Watcher, NonCopyable {
 public:
  // Entries of the CQ that notifications may take after their emulated completions were polled.
  static constexpr uint32_t kMaxLateEntries = 4;

  CqNotifier(DeviceContext& ctx, ibv_cq* cq);
  ~CqNotifier();

  // The next four may sleep, so the caller holds no data lock. The first two count the queue pairs
  // whose emulated completions go to the CQ.
  void acquire();
  void release();
  // Lets go of the CQ so that it can be destroyed.
  void disconnect();
  // From now on the completions go to `cq`, which has the same channel.
  void move_to(ibv_cq* cq);
  // These wait, briefly, until every notification has made its completion. The first drops one that
  // has not been sent, and the second returns whether any is left to be polled.
  void cancel_or_await();
  bool await_delivery();

  // This does not wait. `awaited` is whether the program is known to have armed the CQ.
  void notify(bool awaited);
  // The address of this object is a wr_id that no program has a reason to use.
  [[nodiscard]] uint64_t wr_id() const { return reinterpret_cast<uintptr_t>(this); }
  // The program's poll has found that wr_id. Returns false if no notification accounts for it.
  bool note_polled();
  // The program has read one of the CQ's events.
  void note_event() {
    if (fallback_) fallback_->clear();
  }
  // Whether events outlive the device, as they must where a standby goes on bringing messages.
  [[nodiscard]] bool outlives_device() const { return fallback_.has_value(); }

 private:
  struct Connection;

  Time on_wake(Time now) override;
  void connect();
  bool send();
  bool reap();
  bool flush();

  DeviceContext& ctx_;
  const Device& device_;
  const bool has_channel_;
  std::optional<FallbackEvent> fallback_;  // Only the constructor sets it.

  Lock setup_;  // Guards `users_`, and is held while that starts or ends the watch.
  unsigned users_ = 0;
  // Held while `connection_` is replaced, and guards the next three fields. Taken after `setup_`.
  Lock connecting_;
  ibv_cq* cq_;
  Owned<ibv_pd> flush_pd_;
  Owned<ibv_qp> flushed_;

  Lock lock_;  // Guards everything below. Taken after the CQ's lock.
  Reactor* reactor_ = nullptr;
  std::unique_ptr<Connection> connection_;
  bool broken_ = false;
  int in_flight_ = 0;
  unsigned unpolled_ = 0;  // A failed notification may never be polled.
  bool owed_ = false;      // A notification could not be sent.
  bool awaited_ = false;
  bool warned_ = false;
  int flush_error_ = 0;  // The errno of the last flush that failed.
};

}  // namespace verbshim
