#pragma once

#include <cstdint>

namespace verbshim {

// What becomes of a message that finds no receive posted on its member.
enum class RnrBehaviour : uint8_t {
  retries,   // Its sender tries again until it succeeds.
  drops,     // UC and UD lose it.
  gives_up,  // Its sender has few retries, so the connection may fail.
  fatal,     // As on iWARP. The call that cannot get full depth fails instead.
};

// Bytes that the process may stage.
struct StagingLimits {
  uint64_t budget = 0;
  uint64_t full = 0;  // For members whose senders give up. At least the budget.
};

// What the members of a process have claimed.
struct StagingClaims {
  uint64_t floors = 0;  // Bytes that they cannot do without: receive queues and first buffers.
  uint64_t extra = 0;   // Bytes of all other depth.
  uint64_t members = 0;
};

// Decides how many buffers a member stages, and how large they are. It is arithmetic on a snapshot,
// and touches no device.
//
// A posted receive cannot be taken back, and nobody knows how many members are yet to come. So
// extra depth leaves free half of the budget or 128 MiB, whichever is less, and each grant takes
// only a part of what remains.
class DepthPolicy {
 public:
  // `others` leaves out the extra depth of the member in question.
  DepthPolicy(const StagingLimits& limits, const StagingClaims& others)
      : limits_(limits), others_(others) {}

  // Each of these returns 1 to `wanted` buffers of `size` bytes, or 0 if none is wanted.

  // Before any traffic: all that is wanted, while that is cheap.
  [[nodiscard]] uint32_t first_depth(RnrBehaviour rnr, uint32_t wanted, uint64_t size) const;
  // After a burst has used up most of the member's `depth`. Never less than that.
  [[nodiscard]] uint32_t depth_after_burst(uint32_t depth, uint32_t wanted, uint64_t size) const;
  // For a member that saw no burst lately, while some are rationed: a step towards its fair share.
  [[nodiscard]] uint32_t depth_at_rest(uint32_t depth, uint32_t wanted, uint64_t size) const;

  // The size of a new member's real receive queue, which is fixed for its life. `members` and
  // `wqes` count those that the same SRQ has already.
  [[nodiscard]] uint32_t queue_size(uint32_t srq_size, uint32_t members, uint64_t wqes) const;
  // What such a queue counts for in the budget. One of an ordinary size counts for nothing, since
  // a queue pair without an SRQ has one too.
  [[nodiscard]] static uint64_t queue_bytes(uint32_t queue_size);
  // The size of a buffer for entries of up to `length` bytes. `others` leaves out the first buffers
  // of these `members`.
  [[nodiscard]] uint64_t buffer_size(uint64_t length, uint32_t members) const;
  // The smallest buffer that takes a message of `length` bytes.
  [[nodiscard]] static uint64_t tight_size(uint64_t length);

 private:
  [[nodiscard]] uint64_t extra_allowed() const;
  [[nodiscard]] uint64_t extra_left() const;

  StagingLimits limits_;
  StagingClaims others_;
};

}  // namespace verbshim
