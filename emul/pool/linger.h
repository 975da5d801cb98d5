#pragma once

#include "emul/pool/connection_cache.h"

namespace verbshim {

// A program may destroy its queue pair, or exit, straight after its last message. This makes it
// wait, for rd_linger at most, while the pool still owes its peers a send or an ack. It owns the
// list of senders, which the pool's lock guards. Its calls are made without that lock.
class Linger : PoolPart, NonCopyable {
 public:
  explicit Linger(const PoolPart& pool) : PoolPart(pool) {}

  List<TxEndpoint, Registered> senders;

  // Waiting, at exit() too, is enabled only between these two calls.
  void start();
  void stop();
  // For the sends of `sender`, which may be null, and for all acks.
  void wait_for(const TxEndpoint* sender);
  // For the sends from this memory region.
  void wait_for_region(uint32_t lkey);

 private:
  static void at_exit();
  void wait(const std::function<bool(const TxEndpoint&)>& is_awaited, bool for_acks);

  std::atomic<bool> started_{false};
};

}  // namespace verbshim
