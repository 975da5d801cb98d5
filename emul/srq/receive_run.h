#pragma once

#include "emul/srq/receive_queue.h"

namespace verbshim {

// The fast path for messages that arrive together: one hold of the queue's lock, and only entries
// whose first SGE has room and whose use raises no event. Anything else is for
// ReceiveQueue::deliver().
class ReceiveQueue::Run {
 public:
  explicit Run(ReceiveQueue& queue) : queue_(queue), guard_(queue.polling().lock) {}

  [[nodiscard]] uint32_t left() const { return queue_.entries().size(); }

  // Takes the oldest entry, and sets `to` to where its `length` bytes go.
  bool take(uint32_t length, uint64_t& wr_id, std::byte*& to) {
    RecvWqeQueue& entries = queue_.entries();
    if (entries.size() <= entries.limit()) return false;
    const Receive& entry = entries.front();
    const ibv_sge& sge = entry.sges()[0];
    if (length > sge.length) return false;
    MrCacheEntry& mr_cache = queue_.polling().mr_cache;
    if (mr_cache.key != sge.lkey) [[unlikely]] {
      mr_cache = queue_.ctx().regions.cache_entry(sge.lkey, queue_.receiver_.pd_handle());
      if (mr_cache.key != sge.lkey) return false;
    }
    if (!mr_cache.covers(sge.addr, length)) return false;
    wr_id = entry.wr_id;
    entries.pop_front();
    to = mr_cache.at(sge.addr);
    return true;
  }

 private:
  ReceiveQueue& queue_;
  const Guard guard_;
};

}  // namespace verbshim
