#pragma once

#include "emul/lookup_table.h"
#include "emul/pool/flow.h"

namespace verbshim {

// Resolves the attributes of an address handle or a connected queue pair.
Destination destination_of(const Device& device, const ibv_ah_attr& attr);

// Where the program's address handles lead. The handles stay the vendor's.
class Addresses {
 public:
  explicit Addresses(const Gates& readers) : table_(readers) {}

  void add(const ibv_ah* ah, const Destination& destination) {
    table_.insert({key_of(ah), destination});
  }
  void remove(const ibv_ah* ah) {
    table_.erase(key_of(ah), [](const Record&) { return true; });
    ++removals_;
  }

  // For engines, under their lock. While this stays the same, so does what a handle means.
  [[nodiscard]] uint64_t removals() const { return removals_.load(std::memory_order_relaxed); }
  [[nodiscard]] const Destination* find(const ibv_ah* ah) const {
    const Record* record = table_.find(key_of(ah));
    return record != nullptr ? &record->destination : nullptr;
  }

 private:
  struct Record {
    uintptr_t key;
    Destination destination;
  };
  static uintptr_t key_of(const ibv_ah* ah) { return reinterpret_cast<uintptr_t>(ah); }

  LookupTable<Record> table_;
  std::atomic<uint64_t> removals_{0};
};

}  // namespace verbshim
