#pragma once

#include "emul/srq/receive_queue.h"

namespace verbshim {

// The short way for messages that arrive together: one hold of the queue's lock, and only entries
// with one SGE whose use raises no event. Anything else is for ReceiveQueue::deliver().
class ReceiveQueue::Run {
 public:
  explicit Run(ReceiveQueue& queue) : queue_(queue), guard_(queue.gate_.lock) {}

  [[nodiscard]] uint32_t left() const { return queue_.entries_.size(); }

  // Takes the oldest entry and returns where its `length` bytes go, or null.
  std::byte* take(uint32_t length, uint64_t& wr_id) {
    ReceiveRing& entries = queue_.entries_;
    if (entries.size() <= queue_.limit_) return nullptr;
    const Receive& entry = entries.front();
    const ibv_sge& sge = entry.sges()[0];
    if (entry.sge_count != 1 || length > sge.length) return nullptr;
    Window& window = queue_.gate_.window;
    if (window.key != sge.lkey) [[unlikely]] {
      window = queue_.host_.regions.window(sge.lkey, queue_.pd_handle_);
      if (window.key != sge.lkey) return nullptr;
    }
    const uint64_t offset = sge.addr - window.iova;
    if (offset > window.length || length > window.length - offset) return nullptr;
    wr_id = entry.wr_id;
    entries.pop_front();
    return window.base + offset;
  }

 private:
  ReceiveQueue& queue_;
  const Guard guard_;
};

}  // namespace verbshim
