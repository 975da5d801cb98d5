#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "common/clock.h"
#include "common/lock.h"
#include "common/scope.h"

namespace verbshim {

// pool_size is per process and device, while each context has a pool. This owns one pool's share
// of those connection slots. process_lock() guards the list of shares, and the counts are atomic.
class ConnectionQuota : NonCopyable {
 public:
  // `wake` is called, under process_lock(), when another pool wants a slot.
  ConnectionQuota(const std::string& device, uint64_t pool_id, std::function<void()> wake)
      : total_(total_for(device)), pool_id_(pool_id), wake_(std::move(wake)) {
    const Guard guard(process_lock());
    total_.shares.push_back(this);
  }
  ~ConnectionQuota() {
    const Guard guard(process_lock());
    std::erase(total_.shares, this);
    if (total_.shares.empty()) total_.ceiling = 0;
  }

  // Takes a slot, unless the process has `limit` already.
  bool take(uint32_t limit) {
    for (uint32_t used = total_.slots; used < limit;) {
      if (!total_.slots.compare_exchange_weak(used, used + 1)) continue;
      ++slots_;
      return true;
    }
    return false;
  }
  void give_back() {
    --slots_;
    --total_.slots;
  }
  // `pool_size`, or less if the device has lately refused a connection. That limit creeps up again,
  // since others may have freed what they held.
  [[nodiscard]] uint32_t limit(uint32_t pool_size, Time now) const {
    const uint32_t ceiling = total_.ceiling;
    if (ceiling == 0) return pool_size;
    const int64_t raised = std::max<int64_t>((now - total_.refused_at.load()) / kRaiseInterval, 0);
    return static_cast<uint32_t>(std::min<int64_t>(pool_size, ceiling + raised));
  }
  [[nodiscard]] uint32_t slots_in_use() const { return total_.slots; }
  // Counts the process's connections that have a queue pair.
  void count_qp(int change) { total_.qps += change; }
  [[nodiscard]] uint32_t qps() const { return total_.qps; }
  // The device has no room for another. Returns whether this is the first time.
  bool note_refusal(Time now) {
    total_.refused_at = now;
    return total_.ceiling.exchange(std::max(qps(), 1U)) == 0;
  }
  // Each pool that is asked gives up one slot, so only `wanted` are. A new `turn` asks others.
  void ask_others(uint32_t wanted, uint64_t turn) {
    const Guard guard(process_lock());
    for (size_t i = 0; i < total_.shares.size() && wanted != 0; ++i) {
      ConnectionQuota& other = *total_.shares[(turn + i) % total_.shares.size()];
      if (&other == this || other.slots_ == 0) continue;
      other.asked_ = true;
      other.wake_();
      --wanted;
    }
  }
  // Whether another pool has asked since the last call.
  bool was_asked() { return asked_.exchange(false); }
  // Whether this is a pool of the same process and device.
  [[nodiscard]] bool is_shared_with(uint64_t pool_id) const {
    const Guard guard(process_lock());
    return std::ranges::find(total_.shares, pool_id, &ConnectionQuota::pool_id_) !=
           total_.shares.end();
  }

 private:
  static constexpr auto kRaiseInterval = 500ms;

  struct Total {
    std::atomic<uint32_t> slots{0};
    std::atomic<uint32_t> qps{0};
    std::atomic<uint32_t> ceiling{0};  // Zero until a refusal.
    std::atomic<Time> refused_at{};
    std::vector<ConnectionQuota*> shares;
  };

  static Total& total_for(const std::string& device) {
    auto& totals = process_instance<std::map<std::string, Total>>();
    const Guard guard(process_lock());
    return totals[device];
  }

  Total& total_;
  const uint64_t pool_id_;
  const std::function<void()> wake_;
  std::atomic<uint32_t> slots_{0};
  std::atomic<bool> asked_{false};
};

}  // namespace verbshim
