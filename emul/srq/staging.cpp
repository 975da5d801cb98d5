#include "emul/srq/staging.h"

#include <algorithm>

namespace verbshim {
namespace {

// Registrations grow with use, so that a small SRQ pins little and a large one makes few calls.
constexpr uint64_t kSmallestChunk = 32 << 10;
constexpr uint64_t kLargestChunk = 1 << 20;

}  // namespace

Chunk::Chunk(const Device& device, ibv_pd* pd, uint32_t size, uint32_t count)
    : memory(device, pd, size_t{size} * count), slots(count) {
  std::byte* next = memory.data();
  for (Slot& slot : slots) {
    slot.sge = {.addr = reinterpret_cast<uintptr_t>(next), .length = size, .lkey = memory.lkey()};
    slot.wr = {.wr_id = reinterpret_cast<uintptr_t>(&slot),
               .next = nullptr,
               .sg_list = &slot.sge,
               .num_sge = 1};
    slot.chunk = this;
    next += size;
  }
}

Staging::~Staging() { pinned_.subtract(bytes_); }

void Staging::add_chunk(uint32_t size, uint32_t count) {
  const Chunk& chunk = chunks_.emplace_back(device_, pd, size, count);
  bytes_ += chunk.memory.size();
  pinned_.add(chunk.memory.size());
}

void Staging::grow_buffers(uint32_t size) {
  if (size <= size_) return;
  add_chunk(size, std::max(members, 1U));
  size_ = size;
  while (!free_.empty()) free_.pop_front();
  for (Slot& slot : chunks_.back().slots) free_.push_back(slot);
  for (auto chunk = chunks_.begin(); chunk != chunks_.end();) free_if_outgrown(*chunk++);
}

Slot* Staging::acquire(uint64_t allowance) {
  if (free_.empty()) {
    if (allowance < size_) return nullptr;
    const uint64_t bytes =
        std::min(allowance, std::clamp(bytes_ / 4, kSmallestChunk, kLargestChunk));
    add_chunk(size_, static_cast<uint32_t>(std::max<uint64_t>(bytes / size_, 1)));
    for (Slot& slot : chunks_.back().slots) free_.push_back(slot);
  }
  Slot& slot = free_.pop_front();
  ++slot.chunk->in_use;
  return &slot;
}

void Staging::release(Slot& slot) {
  List<Slot, Held>::remove(slot);
  --slot.chunk->in_use;
  if (slot.sge.length == size_) free_.push_back(slot);
  free_if_outgrown(*slot.chunk);
}

void Staging::free_if_outgrown(Chunk& chunk) {
  if (chunk.in_use != 0 || chunk.slots.front().sge.length == size_) return;
  bytes_ -= chunk.memory.size();
  pinned_.subtract(chunk.memory.size());
  chunks_.remove_if([&](const Chunk& other) { return &other == &chunk; });
}

}  // namespace verbshim
