#include "hooks/object_table.h"

namespace verbshim {

void ObjectTable::keep(const void* visible, std::shared_ptr<void> object,
                       const Dependencies& dependencies) {
  const Guard guard(lock_);
  for (const void* used : dependencies) users_.try_emplace(used);
  Entry& entry = entries_[visible];
  entry = {std::move(object), dependencies};
  for (const void* used : dependencies) ++users_[used];
}

void ObjectTable::discard(const void* visible) {
  const Guard guard(lock_);
  Entry entry = std::move(entries_.extract(visible).mapped());
  {
    const Unlocked unlocked(lock_);
    entry.object.reset();
  }
  for (const void* used : entry.dependencies) {
    if (--users_[used] == 0) users_.erase(used);
  }
}

bool ObjectTable::is_in_use(const void* visible) {
  const Guard guard(lock_);
  const auto found = users_.find(visible);
  return found != users_.end() && found->second != 0;
}

void ObjectTable::clear() {
  while (!entries_.empty()) {
    for (auto next = entries_.begin(); next != entries_.end();) {
      if (const void* visible = next++->first; !is_in_use(visible)) discard(visible);
    }
  }
}

}  // namespace verbshim
