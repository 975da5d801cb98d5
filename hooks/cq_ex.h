#pragma once

#include <thread>

#include "emul/progress/completion_queue.h"

namespace verbshim {

// ibv_start_poll() and its readers, over both sides of a CQ.
class ExtendedPoller {
 public:
  ExtendedPoller(CompletionQueue& queue, ibv_cq_ex& cq) : queue_(queue), cq_(cq), vendor_(cq) {}

  // Puts this poller's entry points in the CQ.
  void take_over();

 private:
  // Only the device can know the added fields, so emulated completions show them as zero.
  struct Completion : ibv_wc {
    uint64_t timestamp;
    uint64_t wallclock_ns;
    uint32_t flow_tag;
    uint16_t cvlan;
  };

  static ExtendedPoller& of(ibv_cq_ex* cq);
  template <typename Visit>
  static void for_each_reader(Visit visit);

  // False in a batch that the vendor began before take_over().
  [[nodiscard]] bool in_batch() const {
    return owner_.load(std::memory_order_relaxed) == std::this_thread::get_id();
  }
  int start(const ibv_poll_cq_attr& attr);
  int advance();
  int try_vendor();
  int try_growable();
  int try_emulated();
  int show_current(bool is_the_vendors);
  void end();

  CompletionQueue& queue_;
  ibv_cq_ex& cq_;
  const ibv_cq_ex vendor_;  // For its entry points.
  std::atomic<std::thread::id> owner_;

  Lock batch_;  // Held from start to end, before any other lock. Guards what follows.
  bool emulated_first_ = false;
  Completion current_{};
};

}  // namespace verbshim
