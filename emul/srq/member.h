#pragma once

#include "emul/progress/completion_queue.h"
#include "emul/srq/bounce_pool.h"
#include "emul/srq/staging_budget.h"

namespace verbshim {

struct Joined;
struct NeedsRefill;
struct AwaitsBuffers;
struct Monitored;

// A real queue pair that is attached to an emulated SRQ. It receives into bounce buffers that are
// staged (posted ahead) on its own RQ. The ReceiveQueue's lock guards it.
struct Member : Link<Joined>, Link<NeedsRefill>, Link<AwaitsBuffers>, Link<Monitored> {
  enum class State : uint8_t {
    idle,       // In RESET, or on its way there or to destruction: nothing is posted to it.
    receiving,  // From INIT on, since the iWARP kernel connects a queue pair without any verb.
    failed,
  };

  static constexpr uint32_t kNoFastPath = UINT32_MAX;

  // While the SRQ has more entries than this, a message is copied and its buffer posted again, and
  // none of the counts below change.
  uint32_t fast_path_above = kNoFastPath;
  ibv_qp* qp = nullptr;
  CompletionQueue* cq = nullptr;

  ibv_qp* proxy = nullptr;  // The element of its LAST_WQE_REACHED; null if it gets none.
  uint32_t number = 0;
  ibv_qp_type type = IBV_QPT_RC;
  State state = State::idle;
  bool was_reset = false;  // So an error may be from an earlier life.
  size_t internal_cq = 0;
  uint32_t queue_size = 0;  // Of its real RQ.
  BouncePool* pool = nullptr;

  // The DepthPlanner writes these.
  RnrBehaviour rnr = RnrBehaviour::retries;
  uint32_t ceiling = UINT32_MAX;  // Its owner wants it no deeper.
  uint32_t depth = 0;             // The buffers that it has been granted.
  uint64_t granted_bytes = 0;
  bool rationed = false;    // Its depth is less than the SRQ could fill.
  bool may_deepen = false;  // It has one buffer, there is memory for more, and it is watched.
  bool had_burst = false;   // Since the last review.
  uint32_t pass = 0;
  uint32_t burst = 0;         // Its completions in that pass over the internal CQs.
  uint64_t last_message = 0;  // Its number in the SRQ's count of messages; 0 before the first.

  // The Refiller writes these.
  uint32_t posted = 0;        // Buffers and loans on its real RQ.
  uint32_t loans = 0;         // Those of them that hold one of the program's entries.
  uint32_t held = 0;          // What is posted, and the buffers of messages that wait.
  uint32_t held_current = 0;  // Those of them that are buffers of the pool's present size.
  uint64_t held_bytes = 0;    // Of all its buffers, stale ones too.
  List<Slot, Held> slots;
  List<Slot, Held> stale;  // Posted before a reset; the device may still flush or fill them.
  BouncePool::Order order;
  StagingClaim claim;

  // The QpErrorMonitor writes these.
  bool rejecting = false;  // It failed on one message, so hardware would have taken no later one.
  std::optional<ibv_wc> failure;  // That message's completion, until it is reported.
  bool refused = false;           // The device has refused a receive.
  bool flushing = false;          // It is in the error state, and its flushes are yet to come.
  uint8_t checks_left = 0;        // Of its state, after a report of an error.
  Time due = kNever;

  [[nodiscard]] bool lossy() const { return type != IBV_QPT_RC; }
  [[nodiscard]] bool must_not_run_dry() const {
    return rnr == RnrBehaviour::gives_up || rnr == RnrBehaviour::fatal;
  }
  // Whether its next buffer comes before any other member's extra depth.
  [[nodiscard]] bool requires_buffer() const {
    return rnr == RnrBehaviour::fatal || held_current == 0;
  }

  // These follow a change of `depth` or of what is held.
  void update_order() {
    const uint32_t missing = depth - std::min(depth, held_current);
    const uint32_t floor = held_current == 0 ? std::min(missing, 1U) : 0;
    pool->change_order(order, {missing, rnr == RnrBehaviour::fatal ? missing : floor});
  }
  void update_claim() {
    const uint64_t size = pool->buffer_size();
    // Buffers of an earlier size cannot be taken back, so they count as floors.
    const uint64_t earlier = held_bytes - held_current * size;
    claim.set({.floors = size + earlier + DepthPolicy::queue_bytes(queue_size),
               .extra = (std::max({depth, held_current, 1U}) - 1) * size,
               .members = 1});
  }
};

}  // namespace verbshim
