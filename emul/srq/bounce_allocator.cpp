#include "emul/srq/bounce_allocator.h"

#include <algorithm>

namespace verbshim {
namespace {

// Room for any datagram, since some devices drop a longer one without a word.
constexpr uint32_t kDatagramBytes = 4096 + 64;
// Memory is given back by whole chunks, so they stay small.
constexpr uint64_t kMaxChunkBytes = 1 << 20;
constexpr uint64_t kMinSpareBytes = 32 << 10;

uint32_t buffers_per_chunk(uint32_t size) {
  return static_cast<uint32_t>(std::max<uint64_t>(kMaxChunkBytes / size, 1));
}

// Chunks grow with the pool, so that a small SRQ pins little and a large one makes few calls.
uint32_t spare_buffers(const BouncePool& pool, uint64_t budget) {
  const uint64_t left = budget - std::min(budget, staged_bytes());
  const uint64_t bytes = std::min(std::max(pool.bytes() / 4, kMinSpareBytes), left / 16);
  return static_cast<uint32_t>(std::min(bytes, kMaxChunkBytes) / pool.buffer_size());
}

void unpin(ControlSection& section, std::list<Chunk>& chunks) {
  if (!chunks.empty()) section.unlocked([&] { chunks.clear(); });
}

}  // namespace

// iWARP places segments in any order, so a message can reach the overflow buffer unseen.
bool BounceAllocator::can_overflow() const {
  return !device_.is_iwarp() && device_.limits().max_sge >= 2;
}

uint64_t BounceAllocator::bytes() const { return pinned_.own(); }

bool BounceAllocator::has_shortfall() const {
  return std::ranges::any_of(pools_,
                             [](const BouncePool& pool) { return pool.shortfall().wanted != 0; });
}

bool BounceAllocator::has_empty_retired_chunk() const {
  return std::ranges::any_of(pools_, &BouncePool::has_empty_retired_chunk);
}

BouncePool& BounceAllocator::join(ibv_pd* pd, ibv_qp_type type) {
  auto pool = std::ranges::find_if(
      pools_, [&](const BouncePool& each) { return each.pd == pd && each.type == type; });
  if (pool == pools_.end()) {
    pool = pools_.emplace(pools_.end(), pd, type, pinned_);
    pool->set_size(type == IBV_QPT_UD ? kDatagramBytes : size_);
  }
  ++pool->members;
  return *pool;
}

void BounceAllocator::leave(ControlSection& section, BouncePool& pool) {
  if (--pool.members != 0) return;
  std::list<Chunk> unused;
  pool.remove_unused(true, unused);
  pools_.remove_if([&](const BouncePool& each) { return &each == &pool; });
  update_claim();
  unpin(section, unused);
}

// Called without the lock. An overflow buffer is made if one is due and `overflow` is null.
void BounceAllocator::pin(const BouncePool& pool, uint32_t size, uint64_t overflow_size,
                          uint32_t count, std::shared_ptr<StagedMemory> overflow,
                          std::list<Chunk>& chunks) const {
  const auto pin_chunks = [&] {
    std::list<Chunk> made;
    for (uint32_t left = count; left != 0;) {
      const uint32_t part = std::min(left, buffers_per_chunk(size));
      made.emplace_back(device_, pool.pd, size, part, overflow);
      left -= part;
    }
    chunks.splice(chunks.end(), made);
  };
  if (overflow || overflow_size == 0 || pool.type != IBV_QPT_RC || count == 0) return pin_chunks();
  try {
    overflow = std::make_shared<StagedMemory>(device_, pool.pd, overflow_size);
    pin_chunks();
  } catch (const std::system_error&) {
    overflow.reset();
    pin_chunks();
  }
}

void BounceAllocator::resize(ControlSection& section, uint32_t size, uint64_t overflow_size,
                             const std::function<uint32_t(const BouncePool&)>& required) {
  struct Step {
    BouncePool* pool;
    uint32_t count;
    std::list<Chunk> chunks;
  };
  std::list<Step> steps;
  for (BouncePool& pool : pools_) {
    if (pool.type != IBV_QPT_UD) steps.push_back({&pool, required(pool), {}});
  }
  section.unlocked([&] {
    std::list<Step> made = std::move(steps);  // So that a failure unpins them without the lock.
    for (Step& step : made) pin(*step.pool, size, overflow_size, step.count, {}, step.chunks);
    steps = std::move(made);
  });
  size_ = size;
  overflow_size_ = overflow_size;
  for (Step& step : steps) {
    step.pool->set_size(size);
    step.pool->add(step.chunks);
  }
  update_claim();
}

void BounceAllocator::extend(ControlSection& section, BouncePool& pool, uint32_t count) {
  std::list<Chunk> chunks;
  section.unlocked(
      [&] { pin(pool, pool.buffer_size(), overflow_size_, count, pool.overflow(), chunks); });
  pool.add(chunks);
  update_claim();
}

bool BounceAllocator::fill_orders(ControlSection& section, uint64_t optional_bytes,
                                  uint64_t budget) {
  bool refused = false;
  for (BouncePool& pool : pools_) {
    while (pool.shortfall().wanted != 0 && optional_bytes != 0 && !refused) {
      const uint32_t count = std::min(pool.shortfall().wanted + spare_buffers(pool, budget),
                                      buffers_per_chunk(pool.buffer_size()));
      optional_bytes -= std::min(optional_bytes, uint64_t{count} * pool.buffer_size());
      try {
        extend(section, pool, count);
      } catch (const std::exception&) {
        refused = true;
      }
    }
    while (pool.shortfall().required != 0) extend(section, pool, pool.shortfall().required);
  }
  return !refused;
}

void BounceAllocator::trim(ControlSection& section, bool spare) {
  std::list<Chunk> unused;
  for (BouncePool& pool : pools_) pool.remove_unused(spare, unused);
  update_claim();
  unpin(section, unused);
}

void BounceAllocator::update_claim() {
  uint64_t bytes = 0;
  for (const BouncePool& pool : pools_) bytes += pool.overflow() ? pool.overflow()->size() : 0;
  overflow_claim_.set({.floors = bytes});
}

}  // namespace verbshim
