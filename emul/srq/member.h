#pragma once

#include "emul/completion_queue.h"
#include "emul/list.h"
#include "emul/srq/staging.h"

namespace verbshim {

struct Joined;
struct Hungry;  // Holds fewer receives than it should.

// A real queue pair that a receive queue keeps supplied. The receive queue's lock guards it.
struct Member : Link<Joined>, Link<Hungry> {
  enum class State : uint8_t {
    idle,       // In RESET, or on its way there or to destruction: nothing is posted to it.
    receiving,  // From INIT on, since the iWARP kernel connects a queue pair without any verb.
    failed,
  };

  static constexpr uint32_t kUnsteady = UINT32_MAX;

  // What every message touches.
  uint32_t posted = 0;
  uint32_t depth = 0;  // How many it should hold now.
  // With more entries than this, a message changes nothing but the ring: its buffer is posted
  // again.
  uint32_t steady_above = kUnsteady;
  // A member with one receive shows no bursts. It is busy if two of its messages are fewer than
  // `busy_within` apart in the queue's count of messages; 0 turns that test off.
  uint64_t busy_within = 0;
  uint64_t busy_before = 0;  // That count after its last message, plus `busy_within`.
  ibv_qp* qp = nullptr;
  CompletionQueue* cq = nullptr;

  ibv_qp* shown = nullptr;  // The element of its LAST_WQE_REACHED; null if it has none.
  uint32_t number = 0;
  ibv_qp_type type = IBV_QPT_RC;
  State state = State::idle;
  bool rejecting = false;   // It failed on one message, so hardware would have taken no later one.
  bool busy = false;        // Traffic has shown that it deserves more than its first depth.
  bool reused = false;      // It has been reset, so an error may be from an earlier life.
  uint8_t checks_left = 0;  // Of its state, after a report of an error.
  uint32_t ring = 0;        // The size of its real receive queue.
  uint32_t wanted = 0;      // Its depth, were the receive queue deep enough.
  uint32_t held = 0;        // Posted or waiting.
  uint32_t reserved = 0;    // Its claim on the lane, whatever it holds.
  uint32_t loans = 0;
  uint32_t pass = 0;
  uint32_t burst = 0;  // Its completions in that pass over the lanes.
  size_t lane = 0;
  Staging* staging = nullptr;
  List<Slot, Held> slots;

  // With no retry after a missing receive, such a member needs all the depth it can get.
  [[nodiscard]] bool lossy() const { return type != IBV_QPT_RC; }
};

}  // namespace verbshim
