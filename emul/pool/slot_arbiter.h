#pragma once

#include "emul/pool/acceptor.h"
#include "emul/pool/connector.h"

namespace verbshim {

// Decides who gets a connection slot, and which connection is evicted. The pool's lock guards it.
//
// Local flows and peers' requests are served in one order, oldest first. Open connections always
// drain, an attempt never waits for ever, and the oldest request may displace a younger attempt, so
// full pools cannot wait for each other in a circle.
class SlotArbiter : PoolPart {
 public:
  SlotArbiter(const PoolPart& pool, Connector& connector, Acceptor& acceptor)
      : PoolPart(pool), connector_(connector), acceptor_(acceptor) {}

  // `owes_a_slot` says that another pool of the process has asked for one.
  void run(CmChannel& channel, bool owes_a_slot, Time now);

  // Whether the pool has lately had to evict.
  [[nodiscard]] bool is_crowded(Time now) const {
    return now < last_full_ + ctx_.options.pool_idle;
  }

 private:
  uint32_t cut_silent(uint32_t wanted, Time now);
  void evict(uint32_t wanted, const Connection* oldest_request, Time now);

  Connector& connector_;
  Acceptor& acceptor_;
  Time last_full_ = Time::min();
  Time last_cut_;
};

}  // namespace verbshim
