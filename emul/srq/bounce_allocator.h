#pragma once

#include <functional>

#include "emul/srq/bounce_pool.h"
#include "emul/srq/staging_budget.h"

namespace verbshim {

// Owns the BouncePools of one receive queue, and pins and unpins their memory. The queue's lock
// guards it, and is let go for each call to the device; the control lock keeps pools and sizes as
// they are meanwhile.
class BounceAllocator {
 public:
  BounceAllocator(const Device& device, Counter& pinned) : device_(device), pinned_(pinned) {}

  // Whether the device can continue a buffer into an overflow buffer.
  [[nodiscard]] bool can_overflow() const;
  // Of the buffers for RC and UC; 0 before the first entry.
  [[nodiscard]] uint32_t buffer_size() const { return size_; }
  [[nodiscard]] uint64_t bytes() const;
  [[nodiscard]] bool has_shortfall() const;
  [[nodiscard]] bool has_empty_retired_chunk() const;

  BouncePool& join(ibv_pd* pd, ibv_qp_type type);
  void leave(ControlSection& section, BouncePool& pool);

  // Pins `required` buffers of the new size for each pool of RC or UC, and only then retires the
  // old ones, so that a failure changes nothing.
  void resize(ControlSection& section, uint32_t size, uint64_t overflow_size,
              const std::function<uint32_t(const BouncePool&)>& required);
  // Pins what members require, or throws, and about `optional_bytes` of what else they want.
  // Returns false if some of that was refused.
  bool fill_orders(ControlSection& section, uint64_t optional_bytes, uint64_t budget);
  // Unpins the retired chunks that are empty; with `spare`, also those that nobody has ordered.
  void trim(ControlSection& section, bool spare);

 private:
  void pin(const BouncePool& pool, uint32_t size, uint64_t overflow_size, uint32_t count,
           std::shared_ptr<StagedMemory> overflow, std::list<Chunk>& chunks) const;
  void extend(ControlSection& section, BouncePool& pool, uint32_t count);
  void update_claim();

  const Device& device_;
  Counter& pinned_;
  uint32_t size_ = 0;
  uint64_t overflow_size_ = 0;
  std::list<BouncePool> pools_;
  StagingClaim overflow_claim_;
};

}  // namespace verbshim
