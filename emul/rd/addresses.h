#pragma once

#include "emul/context/lookup_table.h"
#include "emul/device/address.h"

namespace verbshim {

// Where the program's address handles lead. The handles stay the vendor's. LookupTable says
// which locks guard it.
class Addresses {
 public:
  explicit Addresses(const PollContexts& readers) : table_(readers) {}

  void add(const ibv_ah* ah, const Path& path) { table_.insert({key_of(ah), path}); }
  void remove(const ibv_ah* ah) {
    table_.erase(key_of(ah), [](const Record&) { return true; });
    ++removals_;
  }

  // For engines, under their lock. While this stays the same, so does what a handle means.
  [[nodiscard]] uint64_t removals() const { return removals_.load(std::memory_order_relaxed); }
  [[nodiscard]] const Path* find(const ibv_ah* ah) const {
    const Record* record = table_.find(key_of(ah));
    return record != nullptr ? &record->path : nullptr;
  }

 private:
  struct Record {
    uintptr_t key;
    Path path;
  };
  static uintptr_t key_of(const ibv_ah* ah) { return reinterpret_cast<uintptr_t>(ah); }

  LookupTable<Record> table_;
  std::atomic<uint64_t> removals_{0};
};

}  // namespace verbshim
