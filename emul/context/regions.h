#pragma once

#include "common/descriptor.h"
#include "emul/context/lookup_table.h"

namespace verbshim {

// What hardware knows about an lkey.
struct Region {
  enum class Kind : uint8_t {
    host,       // The CPU reaches it at `base`.
    unprobed,   // It did at registration, and that is checked again before the first copy.
    device,     // Only the device reaches it: a GPU's memory, dma-buf, another process's.
    unbounded,  // The same, and its range is unknown or unlimited.
  };
  // Any engine may settle an unprobed kind, each under its own lock.
  class SharedKind {
   public:
    SharedKind(Kind kind = Kind::host) : kind_(kind) {}  // NOLINT(google-explicit-constructor)
    SharedKind(const SharedKind& other) : kind_(other.get()) {}
    SharedKind& operator=(const SharedKind& other) {
      if (this != &other) set(other.get());
      return *this;
    }
    [[nodiscard]] Kind get() const { return kind_.load(std::memory_order_relaxed); }
    void set(Kind kind) const { kind_.store(kind, std::memory_order_relaxed); }

   private:
    mutable std::atomic<Kind> kind_;
  };

  // With this, a standby can register the memory after the program has closed its own descriptor.
  struct Dmabuf {
    Descriptor file;
    uint64_t offset;
  };

  // Whether the CPU can read both ends of the range. It asks the kernel, so nothing faults.
  static bool is_readable(const void* base, uint64_t length);

  uint32_t key;  // The lkey.
  uint32_t pd;   // A handle, which a parent domain shares with its protection domain.
  uint64_t iova;
  uint64_t length;
  std::byte* base;
  const ibv_mr* mr;
  SharedKind kind;
  bool writable;
  bool on_demand;
  uint32_t rkey;
  unsigned access;                       // The IBV_ACCESS_* flags.
  std::shared_ptr<const Dmabuf> dmabuf;  // Kept only with pool_standby.

  [[nodiscard]] bool covers(const ibv_sge& sge, uint32_t bytes) const {
    const uint64_t offset = sge.addr - iova;
    return offset <= length && bytes <= length - offset;
  }
};

// Owns a record of each of the program's memory regions. LookupTable says which locks guard it.
class Regions {
 public:
  explicit Regions(const PollContexts& readers) : readers_(readers), table_(readers) {}

  void add(const Region& region) {
    if (region.kind.get() >= Region::Kind::device && !any_unreachable_.exchange(true)) {
      readers_.quiesce();
    }
    table_.insert(region);
  }
  // After this no engine touches the memory. The lkey alone may name a successor already.
  void remove(uint32_t lkey, const ibv_mr* mr) {
    table_.erase(lkey, [mr](const Region& region) { return region.mr == mr; });
  }
  bool copy(uint32_t lkey, Region& out) { return table_.copy(lkey, out); }

  // The rest is for engines, under their lock.

  [[nodiscard]] const Region* find(uint32_t lkey) const { return table_.find(lkey); }
  [[nodiscard]] const Region* find_remote(uint32_t rkey) const {
    const auto has_it = [rkey](const Region& region) { return region.rkey == rkey; };
    // Most devices give a region one key for both uses.
    const Region* likely = table_.find(rkey);
    return likely != nullptr && has_it(*likely) ? likely : table_.find_if(has_it);
  }

  // Where the first `bytes` of an SGE are, or null if the CPU may not touch them.
  [[nodiscard]] std::byte* locate(const ibv_sge& sge, uint32_t bytes, uint32_t pd,
                                  bool writing) const {
    const MrCacheEntry region = cache_entry(sge.lkey, pd, writing);
    return region.key == sge.lkey && region.covers(sge.addr, bytes) ? region.at(sge.addr) : nullptr;
  }

  // Empty unless the CPU may touch the region.
  [[nodiscard]] [[gnu::noinline]] MrCacheEntry cache_entry(uint32_t lkey, uint32_t pd,
                                                           bool writing = true) const {
    const Region* region = table_.find(lkey);
    if (region == nullptr || region->pd != pd || !reaches(*region) ||
        (writing && !region->writable)) {
      return {};
    }
    return {.key = lkey, .iova = region->iova, .length = region->length, .base = region->base};
  }

  // Whether the device would accept the first `bytes` of an SGE.
  [[nodiscard]] bool admits(const ibv_sge& sge, uint32_t bytes, uint32_t pd, bool writing) const {
    const Region* region = table_.find(sge.lkey);
    if (region == nullptr || region->pd != pd) return false;
    return region->kind.get() == Region::Kind::unbounded ||
           ((!writing || region->writable) && region->covers(sge, bytes));
  }

  [[nodiscard]] bool any_unreachable() const {
    return any_unreachable_.load(std::memory_order_relaxed);
  }

  [[nodiscard]] bool unreachable(const ibv_sge* sges, uint32_t count) const {
    if (!any_unreachable()) return false;
    for (uint32_t i = 0; i < count; ++i) {
      const Region* region = table_.find(sges[i].lkey);
      if (region != nullptr && !reaches(*region)) return true;
    }
    return false;
  }

 private:
  [[nodiscard]] bool reaches(const Region& region) const {
    return region.kind.get() == Region::Kind::host || probe(region);
  }
  [[gnu::cold]] bool probe(const Region& region) const;

  const PollContexts& readers_;
  LookupTable<Region> table_;
  mutable std::atomic<bool> any_unreachable_{false};
};

}  // namespace verbshim
