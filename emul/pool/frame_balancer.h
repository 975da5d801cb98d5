#pragma once

#include "emul/pool/connection_cache.h"

namespace verbshim {

// Moves frames to where they are needed. Connections that get bursts are deepened, at the cost of
// those that have had none for a while, and a slab that stalled connections have emptied grows. The
// pool's lock guards it.
class FrameBalancer : PoolPart {
 public:
  explicit FrameBalancer(const PoolPart& pool) : PoolPart(pool) {}

  void run(Time now);

 private:
  void balance_depths(Time now);
  void watch_slabs(Time now);
  void change_depth(Connection& connection, uint8_t depth);

  Time next_review_;  // Of who has had a burst.
  Time next_slab_check_;
};

}  // namespace verbshim
