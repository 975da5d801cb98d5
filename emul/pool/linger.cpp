#include "emul/pool/linger.h"

#include <cstdlib>
#include <set>

namespace verbshim {
namespace {

// Those of the process that have started. None is destroyed while exit() waits for it.
struct Started {
  std::timed_mutex mutex;  // Taken before any pool's lock.
  std::set<Linger*> all;
};

Started& started() { return process_instance<Started>(); }

}  // namespace

void Linger::start() {
  [[maybe_unused]] static const int registered = std::atexit(at_exit);
  const std::lock_guard guard(started().mutex);
  started().all.insert(this);
  started_ = true;
}

void Linger::stop() {
  if (!started_.exchange(false)) return;
  const std::lock_guard guard(started().mutex);
  started().all.erase(this);
}

// The background thread does the work, and no lock is waited for: exit() may have been called from
// a signal handler, on a thread that is inside a verb.
void Linger::wait(const std::function<bool(const TxEndpoint&)>& is_awaited, bool for_acks) {
  bool has_asked = false;
  const auto owes = [&] {
    for (const TxEndpoint& sender : senders) {
      // Hardware drops the sends of a connected queue pair that is destroyed.
      if (!sender.stops_on_error && !sender.queue.empty() && is_awaited(sender)) return true;
    }
    // An ack is out once the peer's device has confirmed a frame that followed it.
    const bool asks_now = !std::exchange(has_asked, true);
    bool awaits_confirmation = false;
    for (Connection& connection : cache_.all()) {
      if (!for_acks || !connection.is_open()) continue;
      if (asks_now && (!connection.acks_due.empty() || !connection.ring.all_frames_done())) {
        connection.request_confirmation();
        transport_.scheduler.ready.push_back(connection);
      }
      awaits_confirmation = awaits_confirmation || connection.awaits_confirmation();
    }
    return awaits_confirmation;
  };
  for (const Time end = Clock::now() + ctx_.options.rd_linger; started_;) {
    if (const std::unique_lock guard(engine_.polling().lock, std::try_to_lock); guard && !owes())
      return;
    if (Clock::now() >= end) return;
    engine_.wake_background();
    std::this_thread::sleep_for(1ms);
  }
}

void Linger::wait_for(const TxEndpoint* sender) {
  wait([sender](const TxEndpoint& each) { return &each == sender; }, true);
}

void Linger::wait_for_region(uint32_t lkey) {
  wait([lkey](const TxEndpoint& each) { return each.queue.refers_to(lkey); }, false);
}

void Linger::at_exit() try {
  const NoCancel no_cancel;
  const std::unique_lock guard(started().mutex, std::chrono::system_clock::now() + 1s);
  if (!guard) return;
  for (Linger* linger : started().all) linger->wait([](const TxEndpoint&) { return true; }, true);
} catch (const std::exception&) {
  // The process is ending, and there is nobody to tell.
}

}  // namespace verbshim
