#include "emul/pool/linger.h"

#include <cstdlib>
#include <set>

namespace verbshim {
namespace {

constexpr unsigned kShortWait = 4;  // Checks, a millisecond apart.
// At exit a pool gets this long for its acks, after the others have used up rd_linger.
constexpr auto kLastChance = 20ms;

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

bool Linger::owes_sends(const Awaited& awaited, Time now) const {
  const auto owes = [&](const TxEndpoint& sender) {
    return !sender.queue.empty() && std::ranges::any_of(sender.peers, [&](const auto& entry) {
      const TxFlow* flow = entry.second.flow.get();
      return flow != nullptr && now < flow->linger_until &&
             (awaited.lkey ? flow->refers_to(*awaited.lkey) : flow->has_work());
    });
  };
  if (awaited.sender != nullptr) return owes(*awaited.sender);
  return awaited.sends && std::any_of(senders.begin(), senders.end(), owes);
}

// An ack is out once the peer's device has confirmed a frame that followed it.
bool Linger::owes_acks(bool asks, Time now) {
  bool owes = now < transport_.datagrams.acks_owed_until();
  for (Connection& connection : cache_.all()) {
    if (!connection.is_open() || connection.raw) continue;
    if (!connection.awaits_confirmation()) connection.linger_until = kNever;
    if (asks && (!connection.acks_due.empty() || !connection.ring.all_frames_done())) {
      connection.request_confirmation();
      transport_.scheduler.ready.push_back(connection);
    }
    owes = owes || (connection.awaits_confirmation() && now < connection.linger_until);
  }
  return owes;
}

// Everything makes progress during a wait, and not only what it is for.
void Linger::note_wait_until(Time end) {
  const std::unique_lock guard(engine_.polling().lock, std::try_to_lock);
  if (!guard) return;
  for (const TxEndpoint& sender : senders) {
    if (sender.queue.empty()) continue;
    for (const auto& [key, peer] : sender.peers) {
      if (peer.flow && peer.flow->has_work())
        peer.flow->linger_until = std::min(peer.flow->linger_until, end);
    }
  }
  for (Connection& connection : cache_.all()) {
    if (connection.awaits_confirmation())
      connection.linger_until = std::min(connection.linger_until, end);
  }
}

// The background thread does the work, and no lock is waited for: exit() may have been called from
// a signal handler, on a thread that is inside a verb.
void Linger::wait(const Awaited& awaited, Time end, bool may_tell_others) {
  bool has_asked = false;
  const auto owes = [&](Time now) {
    return owes_sends(awaited, now) ||
           (!awaited.lkey && owes_acks(!std::exchange(has_asked, true), now));
  };
  for (unsigned checks = 1; started_; ++checks) {
    const Time now = Clock::now();
    if (const std::unique_lock guard(engine_.polling().lock, std::try_to_lock); guard && !owes(now))
      return;
    if (now >= end) return;
    // Most waits are over before it is worth going through every flow of the process.
    if (may_tell_others && checks >= kShortWait && std::has_single_bit(checks)) {
      const std::unique_lock guard(started().mutex, std::try_to_lock);
      if (guard) {
        for (Linger* linger : started().all) linger->note_wait_until(end);
      }
    }
    engine_.wake_background();
    std::this_thread::sleep_for(1ms);
  }
}

void Linger::wait_for(const TxEndpoint* sender) {
  wait({.sender = sender, .lkey = {}, .sends = false}, Clock::now() + ctx_.options.rd_linger, true);
}

void Linger::wait_for_region(uint32_t lkey) {
  wait({.lkey = lkey}, Clock::now() + ctx_.options.rd_linger, true);
}

void Linger::at_exit() try {
  const NoCancel no_cancel;
  const std::unique_lock guard(started().mutex, std::chrono::system_clock::now() + 1s);
  if (!guard) return;
  const Time start = Clock::now();
  for (Linger* linger : started().all) {
    const auto most = linger->ctx_.options.rd_linger;
    linger->wait(
        {}, std::max(start + most, Clock::now() + std::min<Clock::duration>(most, kLastChance)),
        false);
  }
} catch (const std::exception&) {
  // The process is ending, and there is nobody to tell.
}

}  // namespace verbshim
