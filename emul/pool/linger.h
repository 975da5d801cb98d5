#pragma once

#include "emul/pool/connection_cache.h"

namespace verbshim {

// A program may destroy its queue pair, or exit, straight after its last message. This makes it
// wait, for rd_linger at most, while the pool still owes its peers a send or an ack. What one
// wait has outlasted, no later one waits for again. It owns the list of senders, which the pool's
// lock guards. Its calls are made without that lock.
class Linger : PoolPart, NonCopyable {
 public:
  explicit Linger(const PoolPart& pool) : PoolPart(pool) {}

  // RD queue pairs only: hardware drops the sends of a connected one that is destroyed.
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
  // The sends of `sender` if that is set, or else those from the region, or else all.
  struct Awaited {
    const TxEndpoint* sender = nullptr;
    std::optional<uint32_t> lkey;
    bool sends = true;
  };

  void wait(const Awaited& awaited, Time end, bool may_tell_others);
  [[nodiscard]] bool owes_sends(const Awaited& awaited, Time now) const;
  bool owes_acks(bool asks, Time now);
  void note_wait_until(Time end);

  std::atomic<bool> started_{false};
};

}  // namespace verbshim
