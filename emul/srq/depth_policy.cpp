#include "emul/srq/depth_policy.h"

#include <algorithm>

namespace verbshim {
namespace {

constexpr uint64_t kGrowthFactor = 4;
// This much holds the first buffers of over ten thousand members that are yet to come.
constexpr uint64_t kMaxFloorReserve = 128 << 20;
// A first depth takes at most this part of what first depths have left.
constexpr uint64_t kFirstDepthDivisor = 8;
// A burst asks for at most this much more at a time, so that pinning it leaves no gap in traffic.
constexpr uint64_t kMaxGrowthBytes = 8 << 20;

// An SRQ may be resized, so a receive queue has at least this many WQEs while they are cheap.
constexpr uint32_t kRoomyQueue = 256;
constexpr uint32_t kMinQueue = 64;
constexpr uint32_t kMembersWithRoomyQueues = 64;
constexpr uint64_t kRoomyQueuesNeed = 16 << 20;
// Each WQE needs a CQE too, and a poll reads every CQ.
constexpr uint64_t kMaxCheapWqes = 256 << 10;
constexpr uint64_t kQueueDivisor = 64;
// What a device pins for one receive: a WQE and a CQE.
constexpr uint64_t kBytesPerWqe = 128;
// The large queues of one SRQ take at most this part of the budget.
constexpr uint64_t kAllQueuesDivisor = 8;

// Buffers are this many times the largest entry, so that entries can grow on live members.
constexpr uint64_t kHeadroom = 2;
constexpr uint64_t kCacheLine = 64;
constexpr uint64_t kMaxMessage = uint64_t{1} << 31;

uint64_t left_of(uint64_t limit, uint64_t used) { return limit - std::min(limit, used); }

uint64_t aligned(uint64_t size) {
  return std::min((size + kCacheLine - 1) / kCacheLine * kCacheLine, kMaxMessage);
}

uint32_t depth_for(uint64_t extra_bytes, uint32_t wanted, uint64_t size) {
  return static_cast<uint32_t>(std::min<uint64_t>(wanted, 1 + extra_bytes / size));
}

}  // namespace

uint64_t DepthPolicy::extra_allowed() const {
  return left_of(limits_.budget,
                 std::max(others_.floors, std::min(limits_.budget / 2, kMaxFloorReserve)));
}

uint64_t DepthPolicy::extra_left() const { return left_of(extra_allowed(), others_.extra); }

uint32_t DepthPolicy::first_depth(RnrBehaviour rnr, uint32_t wanted, uint64_t size) const {
  const uint64_t claimed = others_.floors + others_.extra;
  if (rnr == RnrBehaviour::fatal) return wanted;
  if (rnr == RnrBehaviour::gives_up) return depth_for(left_of(limits_.full, claimed), wanted, size);
  if (rnr == RnrBehaviour::drops) {
    return depth_for(left_of(limits_.budget, claimed) / 4 * 3, wanted, size);
  }
  // The last quarter is mostly kept for members whose traffic shows that they need it.
  const uint64_t early = left_of(extra_allowed() / 4 * 3, others_.extra) / kFirstDepthDivisor;
  const uint64_t late = extra_left() / (4 * std::max(others_.members, kFirstDepthDivisor));
  return depth_for(std::max(early, late), wanted, size);
}

uint32_t DepthPolicy::depth_after_burst(uint32_t depth, uint32_t wanted, uint64_t size) const {
  const uint64_t held = left_of(depth, 1) * size;
  const uint64_t step =
      std::min((kGrowthFactor - 1) * depth * size, std::max(kMaxGrowthBytes, size));
  return depth_for(held + std::min(step, left_of(extra_left(), held) / 2), wanted, size);
}

uint32_t DepthPolicy::depth_at_rest(uint32_t depth, uint32_t wanted, uint64_t size) const {
  const uint64_t fair = extra_allowed() / 4 * 3 / std::max<uint64_t>(others_.members, 1);
  const uint32_t fair_depth = depth_for(fair, wanted, size);
  if (depth >= fair_depth) return std::clamp(depth / 2, fair_depth, wanted);
  // An idle member never gives a buffer back, so it gets none of what is kept for bursts.
  const uint64_t spare = left_of(extra_allowed() / 4 * 3, others_.extra);
  return std::max(depth, depth_for(std::min(fair, spare / 2), wanted, size));
}

uint32_t DepthPolicy::queue_size(uint32_t srq_size, uint32_t members, uint64_t wqes) const {
  const bool roomy = members < kMembersWithRoomyQueues && limits_.full >= kRoomyQueuesNeed;
  const uint64_t cheap = std::min(
      left_of(limits_.budget, others_.floors + others_.extra) / kQueueDivisor / kBytesPerWqe,
      left_of(std::min(kMaxCheapWqes, limits_.budget / kAllQueuesDivisor / kBytesPerWqe), wqes));
  const uint32_t useful =
      std::max(srq_size, limits_.full >= kRoomyQueuesNeed ? kRoomyQueue : kMinQueue);
  return static_cast<uint32_t>(
      std::clamp<uint64_t>(cheap, roomy ? kRoomyQueue : kMinQueue, useful));
}

uint64_t DepthPolicy::queue_bytes(uint32_t queue_size) {
  return left_of(queue_size, kRoomyQueue) * kBytesPerWqe;
}

uint64_t DepthPolicy::buffer_size(uint64_t length, uint32_t members) const {
  const bool roomy =
      others_.floors + kHeadroom * length * std::max(members, 1U) <= limits_.budget / 2;
  return std::max(roomy ? aligned(kHeadroom * length) : 0, tight_size(length));
}

// The end of a buffer holds a mark, which a message that fits its entry must not reach.
uint64_t DepthPolicy::tight_size(uint64_t length) {
  return aligned(std::min(length, kMaxMessage) + sizeof(uint64_t));
}

}  // namespace verbshim
