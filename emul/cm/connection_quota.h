#pragma once

#include <atomic>
#include <functional>
#include <string>

#include "common/scope.h"

namespace verbshim {

// pool_size is per process and device, while each context has a pool. This owns one pool's share
// of those connection slots. process_lock() guards the list of shares, and the counts are atomic.
class ConnectionQuota : NonCopyable {
 public:
  // `wake` is called, under process_lock(), when another pool wants a slot.
  ConnectionQuota(const std::string& device, uint64_t pool_id, std::function<void()> wake);
  ~ConnectionQuota();

  // Takes a slot, unless the process has `limit` already.
  bool take(uint32_t limit);
  void give_back();
  // Each pool that is asked gives up one slot, so only `wanted` are. A new `turn` asks others.
  void ask_others(uint32_t wanted, uint64_t turn);
  // Whether another pool has asked since the last call.
  bool was_asked() { return asked_.exchange(false); }
  // Whether this is a pool of the same process and device.
  [[nodiscard]] bool is_shared_with(uint64_t pool_id) const;

 private:
  struct Total;
  static Total& total_for(const std::string& device);

  Total& total_;
  const uint64_t pool_id_;
  const std::function<void()> wake_;
  std::atomic<uint32_t> slots_{0};
  std::atomic<bool> asked_{false};
};

}  // namespace verbshim
