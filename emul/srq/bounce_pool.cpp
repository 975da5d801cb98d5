#include "emul/srq/bounce_pool.h"

#include <algorithm>

#include "common/random.h"
#include "emul/srq/staging_budget.h"

namespace verbshim {
namespace {

// Random, so that no payload has a reason to match it.
uint64_t mark() {
  static const uint64_t value = random_id();
  return value;
}

volatile uint64_t& mark_of(const Slot& slot) {
  return *reinterpret_cast<volatile uint64_t*>(slot.data() + slot.size() - sizeof(uint64_t));
}

// The device may be writing to the buffer, which is what this is there to see.
[[gnu::no_sanitize_thread]] bool is_marked(const Slot& slot) { return mark_of(slot) == mark(); }

ibv_sge sge_of(const PinnedBuffer& memory, size_t offset, size_t length) {
  return {.addr = reinterpret_cast<uintptr_t>(memory.data() + offset),
          .length = static_cast<uint32_t>(length),
          .lkey = memory.lkey()};
}

}  // namespace

StagedMemory::StagedMemory(const Device& device, ibv_pd* pd, size_t length)
    : PinnedBuffer(device, pd, length) {
  add_staged_bytes(static_cast<int64_t>(size()));
}

StagedMemory::~StagedMemory() { add_staged_bytes(-static_cast<int64_t>(size())); }

Chunk::Chunk(const Device& device, ibv_pd* pd, uint32_t size, uint32_t count,
             std::shared_ptr<StagedMemory> overflow_buffer)
    : memory(device, pd, size_t{size} * count),
      overflow(std::move(overflow_buffer)),
      slots(memory.size() / size) {
  size_t offset = 0;
  for (Slot& slot : slots) {
    slot.sges[0] = sge_of(memory, std::exchange(offset, offset + size), size);
    slot.wr = {.wr_id = reinterpret_cast<uintptr_t>(&slot),
               .next = nullptr,
               .sg_list = slot.sges.data(),
               .num_sge = overflow ? 2 : 1};
    slot.chunk = this;
    if (!overflow) continue;
    slot.sges[1] = sge_of(*overflow, 0, overflow->size());
    mark_of(slot) = mark();
  }
}

void BouncePool::count_bytes() {
  pinned_.subtract(std::exchange(bytes_, 0));
  // Chunks that share an overflow buffer are neighbours.
  const StagedMemory* counted = nullptr;
  for (const Chunk& chunk : chunks_) {
    bytes_ += chunk.memory.size();
    if (chunk.overflow && std::exchange(counted, chunk.overflow.get()) != chunk.overflow.get()) {
      bytes_ += chunk.overflow->size();
    }
  }
  pinned_.add(bytes_);
}

void BouncePool::change_order(Order& order, Order next) {
  ordered_.wanted += next.wanted - order.wanted;
  ordered_.required += next.required - order.required;
  order = next;
}

BouncePool::Order BouncePool::shortfall() const {
  const auto uncovered = [this](uint32_t count) { return count - std::min(count, free_count_); };
  return {.wanted = uncovered(ordered_.wanted), .required = uncovered(ordered_.required)};
}

void BouncePool::set_size(uint32_t size) {
  size_ = size;
  overflow_.reset();
  for (; free_count_ != 0; --free_count_) free_.pop_front();
  for (Chunk& chunk : chunks_) {
    chunk.retired = true;
    has_empty_retired_chunk_ = has_empty_retired_chunk_ || chunk.in_use == 0;
  }
}

void BouncePool::add(std::list<Chunk>& chunks) {
  for (Chunk& chunk : chunks) {
    for (Slot& slot : chunk.slots) free_.push_back(slot);
    free_count_ += chunk.slots.size();
    overflow_ = chunk.overflow;
  }
  chunks_.splice(chunks_.end(), chunks);
  count_bytes();
}

void BouncePool::remove_unused(bool spare, std::list<Chunk>& unused) {
  for (auto next = chunks_.begin(); next != chunks_.end();) {
    const auto chunk = next++;
    const size_t count = chunk->slots.size();
    if (chunk->in_use != 0) continue;
    if (!chunk->retired) {
      if (!spare || (members != 0 && free_count_ < ordered_.wanted + count)) continue;
      for (Slot& slot : chunk->slots) List<Slot, Held>::remove(slot);
      free_count_ -= count;
    }
    unused.splice(unused.end(), chunks_, chunk);
  }
  // The overflow buffer goes with the last chunk that uses it.
  if (chunks_.empty() || chunks_.back().retired) overflow_.reset();
  has_empty_retired_chunk_ = false;
  count_bytes();
}

Slot* BouncePool::acquire(bool required) {
  if (free_count_ <= (required ? 0 : ordered_.required)) return nullptr;
  --free_count_;
  Slot& slot = free_.pop_front();
  ++slot.chunk->in_use;
  return &slot;
}

void BouncePool::release(Slot& slot) {
  Chunk& chunk = *slot.chunk;
  // A message that was cut short may have got as far as the overflow buffer.
  if (chunk.overflow && !is_marked(slot)) finish_overflow(slot);
  List<Slot, Held>::remove(slot);
  slot.stale = slot.overwritten = false;
  if (--chunk.in_use == 0 && chunk.retired) has_empty_retired_chunk_ = true;
  if (chunk.retired) return;
  free_.push_back(slot);
  ++free_count_;
}

bool BouncePool::finish_overflow(Slot& slot) {
  // The marks are read only after the copy has read the overflow buffer.
  __sync_synchronize();
  bool whole = !std::exchange(slot.overwritten, false);
  for (Chunk& chunk : chunks_) {
    if (chunk.overflow != slot.chunk->overflow || chunk.in_use == 0) continue;
    for (Slot& other : chunk.slots) {
      if (&other == &slot || is_marked(other)) continue;
      other.overwritten = true;
      whole = false;
    }
  }
  mark_of(slot) = mark();
  return whole;
}

}  // namespace verbshim
