#include "emul/pool/quota.h"

#include <algorithm>
#include <map>

#include "emul/lock.h"

namespace verbshim {

std::shared_ptr<Quota> Quota::join(const std::string& device, Holder& holder) {
  // Never destroyed, since pools may outlive exit(). A forked child starts afresh.
  static auto* const quotas = new std::map<std::pair<unsigned, std::string>, std::weak_ptr<Quota>>;
  const Guard guard(process_lock());
  std::weak_ptr<Quota>& place = (*quotas)[{fork_generation(), device}];
  std::shared_ptr<Quota> quota = place.lock();
  if (!quota) place = quota = std::make_shared<Quota>();
  quota->holders_.push_back(&holder);
  return quota;
}

void Quota::leave(Holder& holder) {
  const Guard guard(process_lock());
  std::erase(holders_, &holder);
}

bool Quota::take(Holder& holder, uint32_t limit) {
  uint32_t used = used_;
  while (used < limit) {
    if (!used_.compare_exchange_weak(used, used + 1)) continue;
    ++holder.places_;
    return true;
  }
  return false;
}

void Quota::give_back(Holder& holder) {
  --holder.places_;
  --used_;
}

void Quota::ask_others(const Holder& asker, uint32_t wanted, uint64_t turn) {
  const Guard guard(process_lock());
  for (size_t i = 0; i < holders_.size() && wanted != 0; ++i) {
    Holder* holder = holders_[(turn + i) % holders_.size()];
    if (holder == &asker || holder->places_ == 0) continue;
    holder->ask_for_room();
    --wanted;
  }
}

bool Quota::is_held_by(uint64_t identity) {
  const Guard guard(process_lock());
  return std::ranges::any_of(holders_,
                             [&](const Holder* holder) { return holder->identity() == identity; });
}

}  // namespace verbshim
