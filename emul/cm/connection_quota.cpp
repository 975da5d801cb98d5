#include "emul/cm/connection_quota.h"

#include <algorithm>
#include <map>
#include <vector>

#include "common/lock.h"

namespace verbshim {

struct ConnectionQuota::Total {
  std::atomic<uint32_t> slots{0};
  std::vector<ConnectionQuota*> shares;
};

ConnectionQuota::Total& ConnectionQuota::total_for(const std::string& device) {
  auto& totals = process_instance<std::map<std::string, Total>>();
  const Guard guard(process_lock());
  return totals[device];
}

ConnectionQuota::ConnectionQuota(const std::string& device, uint64_t pool_id,
                                 std::function<void()> wake)
    : total_(total_for(device)), pool_id_(pool_id), wake_(std::move(wake)) {
  const Guard guard(process_lock());
  total_.shares.push_back(this);
}

ConnectionQuota::~ConnectionQuota() {
  const Guard guard(process_lock());
  std::erase(total_.shares, this);
}

bool ConnectionQuota::take(uint32_t limit) {
  for (uint32_t used = total_.slots; used < limit;) {
    if (!total_.slots.compare_exchange_weak(used, used + 1)) continue;
    ++slots_;
    return true;
  }
  return false;
}

void ConnectionQuota::give_back() {
  --slots_;
  --total_.slots;
}

void ConnectionQuota::ask_others(uint32_t wanted, uint64_t turn) {
  const Guard guard(process_lock());
  for (size_t i = 0; i < total_.shares.size() && wanted != 0; ++i) {
    ConnectionQuota& other = *total_.shares[(turn + i) % total_.shares.size()];
    if (&other == this || other.slots_ == 0) continue;
    other.asked_ = true;
    other.wake_();
    --wanted;
  }
}

bool ConnectionQuota::is_shared_with(uint64_t pool_id) const {
  const Guard guard(process_lock());
  return std::ranges::find(total_.shares, pool_id, &ConnectionQuota::pool_id_) !=
         total_.shares.end();
}

}  // namespace verbshim
