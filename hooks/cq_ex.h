#pragma once

#include <atomic>
#include <thread>

#include "emul/completion_queue.h"

namespace verbshim {

// ibv_start_poll() and its readers, over both sides of a CQ.
class ExtendedPoller {
 public:
  ExtendedPoller(CompletionQueue& queue, ibv_cq_ex& cq) : queue_(queue), cq_(cq), vendor_(cq) {}

  // Puts this poller's entry points in the CQ.
  void take_over();

 private:
  static ExtendedPoller& of(ibv_cq_ex* cq);
  template <auto kReader, auto kField>
  void take_over_reader();

  // False in a batch that the vendor began before take_over().
  [[nodiscard]] bool in_batch() const {
    return owner_.load(std::memory_order_relaxed) == std::this_thread::get_id();
  }
  [[nodiscard]] bool shows_emulated() const { return in_batch() && !vendor_open_; }
  int start(const ibv_poll_cq_attr& attr);
  int advance();
  int try_vendor();
  int try_emulated();
  void close_vendor();
  void end();

  CompletionQueue& queue_;
  ibv_cq_ex& cq_;
  const ibv_cq_ex vendor_;  // For its entry points.
  std::atomic<std::thread::id> owner_;

  Lock batch_;  // Held from start to end, before any other lock. Guards what follows.
  bool vendor_open_ = false;
  bool emulated_first_ = false;
  ibv_wc current_{};
};

}  // namespace verbshim
