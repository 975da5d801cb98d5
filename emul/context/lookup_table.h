#pragma once

#include <bit>
#include <cstdint>
#include <memory>
#include <vector>

#include "emul/context/poll_context.h"

namespace verbshim {

// A map from `Record::key` to records. Engines read it under their own lock and no other; writers
// take the table's lock, must hold no engine's, and wait the readers out before they free anything.
template <typename Record>
class LookupTable : NonCopyable {
 public:
  using Key = decltype(Record::key);

  explicit LookupTable(const PollContexts& readers)
      : readers_(readers), current_(new Buckets(16)) {}
  ~LookupTable() {
    const std::unique_ptr<Buckets> buckets(current_.load());
    for (auto& slot : buckets->slots) {
      if (slot.load() != &erased_) delete slot.load();
    }
  }

  [[nodiscard]] const Record* find(Key key) const {
    const Buckets& buckets = *current_.load(std::memory_order_acquire);
    for (size_t at = buckets.home(key);; at = buckets.after(at)) {
      const Record* record = buckets.slots[at].load(std::memory_order_acquire);
      if (record == nullptr || (record->key == key && record != &erased_)) return record;
    }
  }

  template <typename Predicate>
  [[nodiscard]] const Record* find_if(Predicate matches) const {
    for (const auto& slot : current_.load(std::memory_order_acquire)->slots) {
      const Record* record = slot.load(std::memory_order_acquire);
      if (record != nullptr && record != &erased_ && matches(*record)) return record;
    }
    return nullptr;
  }

  // For readers that are not engines.
  bool copy(Key key, Record& out) {
    const Guard guard(writer_);
    const Record* record = find(key);
    if (record != nullptr) out = *record;
    return record != nullptr;
  }

  void insert(const Record& value) {
    auto record = std::make_unique<Record>(value);
    std::unique_ptr<Buckets> outgrown;
    {
      const Guard guard(writer_);
      if (2 * (used_ + 1) > current_.load()->slots.size()) outgrown = rebuild();
      place(*current_.load(), record.release());
      ++live_;
    }
    if (outgrown) readers_.quiesce();
  }

  // Erases the first record with this key that `matches`.
  template <typename Predicate>
  void erase(Key key, Predicate matches) {
    std::unique_ptr<Record> gone;
    {
      const Guard guard(writer_);
      Buckets& buckets = *current_.load();
      for (size_t at = buckets.home(key); !gone; at = buckets.after(at)) {
        Record* record = buckets.slots[at].load();
        if (record == nullptr) return;
        if (record == &erased_ || record->key != key || !matches(*record)) continue;
        buckets.slots[at].store(&erased_);
        gone.reset(record);
      }
      --live_;
    }
    readers_.quiesce();
  }

 private:
  struct Buckets {
    explicit Buckets(size_t count) : shift(64 - std::countr_zero(count)), slots(count) {}
    [[nodiscard]] size_t home(Key key) const { return (key * 0x9e3779b97f4a7c15ULL) >> shift; }
    [[nodiscard]] size_t after(size_t at) const { return (at + 1) & (slots.size() - 1); }

    int shift;
    std::vector<std::atomic<Record*>> slots;
  };

  void place(Buckets& buckets, Record* record) {
    size_t at = buckets.home(record->key);
    while (buckets.slots[at].load() != nullptr && buckets.slots[at].load() != &erased_) {
      at = buckets.after(at);
    }
    if (buckets.slots[at].exchange(record) == nullptr) ++used_;
  }

  std::unique_ptr<Buckets> rebuild() {
    auto fresh = std::make_unique<Buckets>(std::bit_ceil(4 * live_ + 16));
    used_ = 0;
    for (auto& slot : current_.load()->slots) {
      if (slot.load() != nullptr && slot.load() != &erased_) place(*fresh, slot.load());
    }
    return std::unique_ptr<Buckets>(current_.exchange(fresh.release()));
  }

  const PollContexts& readers_;
  std::atomic<Buckets*> current_;
  Record erased_{};
  Lock writer_;      // Guards changes to the buckets, and the counts.
  size_t used_ = 0;  // Slots that are not empty, the erased ones included.
  size_t live_ = 0;
};

}  // namespace verbshim
