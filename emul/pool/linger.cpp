// A program may destroy its queue pair, or exit, straight after its last message. What it still
// owes its peers goes out first.
#include <algorithm>
#include <cstdlib>
#include <thread>

#include "emul/pool/pool.h"

namespace verbshim {
namespace {

using namespace std::chrono_literals;

constexpr auto kLookEvery = 1ms;

// The open pools of the process. A pool is not destroyed while exit() waits for it.
struct OpenPools {
  const OpenPools* parents;  // Or a leak checker would report it in a forked child.
  std::timed_mutex mutex;    // Taken before any pool's lock.
  std::vector<Pool*> pools;
  unsigned generation = fork_generation();
};

OpenPools& open_pools() {
  // Never destroyed, and a forked child starts afresh.
  static OpenPools* current = nullptr;
  const Guard guard(process_lock());
  if (current == nullptr || current->generation != fork_generation()) {
    current = new OpenPools{current, {}, {}};
  }
  return *current;
}

// Hardware drops the sends of a connected queue pair that is destroyed.
bool has_sends_to_deliver(const Sender& sender) {
  return !sender.stops_on_error && !sender.queue.empty();
}

}  // namespace

void Pool::enlist() {
  [[maybe_unused]] static const int registered = std::atexit(linger_at_exit);
  OpenPools& open = open_pools();
  const std::lock_guard guard(open.mutex);
  if (std::ranges::find(open.pools, this) == open.pools.end()) open.pools.push_back(this);
  enlisted_ = true;
}

void Pool::delist() {
  if (!enlisted_) return;
  OpenPools& open = open_pools();
  const std::lock_guard guard(open.mutex);
  std::erase(open.pools, this);
}

// The background thread does the work, and no lock is waited for: exit() may have been called from
// a signal handler, on a thread that is inside a verb.
template <typename Owes>
void Pool::wait_while(Owes owes) {
  const Time end = Clock::now() + host_.options.rd_linger;
  for (;;) {
    if (const std::unique_lock guard(lock(), std::try_to_lock); guard && !owes()) return;
    if (Clock::now() >= end || reactor_ == nullptr) return;
    wake_background();
    std::this_thread::sleep_for(kLookEvery);
  }
}

// An ack is out once the peer's device has confirmed a frame that followed it.
bool Pool::owes_acks(bool& asked) {
  if (!std::exchange(asked, true)) {
    for (const auto& connection : connections_) {
      if (!connection || !connection->is_open()) continue;
      if (connection->owing.empty() && connection->all_frames_done()) continue;
      connection->must_send = connection->must_confirm = true;
      busy_.push_back(*connection);
    }
  }
  return std::ranges::any_of(connections_, [](const auto& connection) {
    return connection && connection->is_open() && connection->awaits_confirmation();
  });
}

void Pool::linger(const Sender* sender) {
  bool asked = false;
  wait_while(
      [&] { return (sender != nullptr && has_sends_to_deliver(*sender)) || owes_acks(asked); });
}

void Pool::linger_for(uint32_t lkey) {
  wait_while([&] {
    for (const Sender& sender : senders_) {
      if (has_sends_to_deliver(sender) && sender.queue.refers_to(lkey)) return true;
    }
    return false;
  });
}

void Pool::linger_at_exit() try {
  const NoCancel no_cancel;
  OpenPools& open = open_pools();
  const std::unique_lock guard(open.mutex, std::chrono::system_clock::now() + 1s);
  if (!guard) return;
  for (Pool* pool : open.pools) {
    bool asked = false;
    pool->wait_while([&] {
      for (const Sender& sender : pool->senders_) {
        if (has_sends_to_deliver(sender)) return true;
      }
      return pool->owes_acks(asked);
    });
  }
} catch (const std::exception&) {
  // The process is ending, and there is nobody to tell.
}

}  // namespace verbshim
