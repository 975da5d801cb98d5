#pragma once

#include <boost/circular_buffer.hpp>
#include <list>

#include "emul/progress/backing_cq.h"
#include "emul/progress/reactor.h"

namespace verbshim {

// Completions that wait in software, oldest first.
using CompletionRing = boost::circular_buffer<ibv_wc>;

// Moves up to `count` of the oldest to `wc`, and returns how many.
inline int take_completions(CompletionRing& ring, int count, ibv_wc* wc) {
  const size_t taken = std::min<size_t>(count, ring.size());
  std::copy_n(ring.begin(), taken, wc);
  ring.erase_begin(taken);
  return static_cast<int>(taken);
}

// One of the program's CQs as several real ones. A queue pair cannot change its CQ, so the first
// stays as it is and later queue pairs get extensions. Polls take from all, the oldest first.
class GrowableCq final : private Watcher, NonCopyable {
 public:
  GrowableCq(DeviceContext& ctx, ibv_cq* first, ibv_cq& visible, int vector);
  ~GrowableCq();

  // As the verbs of these names.
  int poll(int count, ibv_wc* wc);
  int arm(bool solicited_only);
  int moderate(ibv_modify_cq_attr* attr);

  // The caller lets only one thread at a time into the next five, which may sleep.

  // Throws EINVAL if more completions wait than would fit. `elsewhere` are emulated ones.
  void resize(int entries, size_t elsewhere);
  // Returns an extension that cannot overflow even if this many more completions come at once.
  ibv_cq* claim(uint64_t completions);
  void release(const ibv_cq* extension, uint64_t completions);
  // Whether the first CQ's queue pairs may now make more completions than it holds. While they may,
  // it is emptied at each post and every millisecond.
  void set_overcommitted(bool overcommitted);
  // Throws if the device refuses.
  void destroy_extensions();

  // Whether posts to a queue pair with this real CQ must call make_room().
  [[nodiscard]] bool may_overflow(const ibv_cq* cq) const {
    return cq == first_ && overcommitted_.load(std::memory_order_relaxed);
  }
  // Empties the first CQ. For a signalled send, also waits briefly until its completion will fit.
  void make_room(bool signalled_send);

 private:
  struct Extension : BackingCq {
    using BackingCq::BackingCq;
    uint64_t committed = 0;
  };

  Time on_wake(Time now) override;
  int drain(ibv_cq* cq);
  int drain_all();

  DeviceContext& ctx_;
  ibv_cq* const first_;
  const int first_size_;
  ibv_cq& visible_;
  const int vector_;
  std::atomic<bool> overcommitted_{false};

  Lock lock_;  // Guards what follows. Taken after the CompletionQueue's.
  std::list<Extension> extensions_;
  CompletionRing backlog_;
  int sends_under_way_ = 0;  // Signalled ones that make_room() has let into the first CQ.
  // The program may have armed the CQ before the plugin looked.
  bool solicited_only_ = false;
};

}  // namespace verbshim
