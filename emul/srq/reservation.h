#pragma once

#include "emul/srq/receive_queue.h"

namespace verbshim {

// One hold of a receive queue's lock, by a pool that posts the oldest entries ahead on a real queue
// pair. The entries stay in the queue, so they complete in order and nothing has to come back.
class ReceiveQueue::Reservation {
 public:
  explicit Reservation(ReceiveQueue& queue)
      : entries(queue.entries()), queue_(queue), guard_(queue.polling().lock) {}

  RecvWqeQueue& entries;

  // Returns false if something else may want an entry. `on_contention` is called, under this lock
  // alone, if something does later.
  bool begin(std::function<void()> on_contention) {
    if (!is_possible()) return false;
    queue_.receiver_.on_contention = std::move(on_contention);
    entries.reserve();
    return true;
  }
  [[nodiscard]] bool is_possible() const {
    return !entries.is_reserved() && entries.loaned() == 0 &&
           queue_.receiver_.serves_only_the_pool();
  }
  [[nodiscard]] bool is_contended() const { return !queue_.receiver_.serves_only_the_pool(); }
  // The device must be done with the entries.
  void end() {
    entries.release();
    queue_.receiver_.use_new_entries();
  }
  // The pool hears of the next post.
  void await_post(Engine& pool) { queue_.await_post(pool); }

  // Where the entry's first `bytes` are, or null unless they are in one SGE that the CPU may write.
  std::byte* locate_head(const Receive& entry, uint32_t bytes) {
    const ibv_sge& sge = entry.sges()[0];
    MrCacheEntry& mr_cache = queue_.polling().mr_cache;
    if (mr_cache.key != sge.lkey) [[unlikely]] {
      mr_cache = queue_.ctx().regions.cache_entry(sge.lkey, queue_.receiver_.pd_handle());
      if (mr_cache.key != sge.lkey) return nullptr;
    }
    return bytes <= sge.length && mr_cache.covers(sge.addr, bytes) ? mr_cache.at(sge.addr)
                                                                   : nullptr;
  }

 private:
  ReceiveQueue& queue_;
  const Guard guard_;
};

}  // namespace verbshim
