#pragma once

#include <span>

#include "emul/progress/cq_notifier.h"
#include "emul/progress/growable_cq.h"

namespace verbshim {

class CompletionQueue;

enum class Arming : uint8_t { none, solicited, all };
enum class Solicited : uint8_t { no, unknown, yes };

// The part of a poller's array that is still free. Engines write straight into it when they can.
struct PollOutput {
  const CompletionQueue* cq = nullptr;
  ibv_wc* next = nullptr;
  ibv_wc* end = nullptr;
};

// Hardware fills in nothing else when a request fails.
inline ibv_wc failed_completion(uint64_t wr_id, ibv_wc_status status, uint32_t qp_num) {
  ibv_wc wc{};
  wc.wr_id = wr_id;
  wc.status = status;
  wc.qp_num = qp_num;
  return wc;
}

// Owns the emulated completions of one of the program's CQs, its arming and its notifier. The CQ
// itself stays the vendor's, and a poll takes from both. `lock_` guards the ring and the arming.
class CompletionQueue : NonCopyable {
 public:
  // `visible` is the CQ as the program knows it: `cq` itself, or a proxy.
  CompletionQueue(DeviceContext& ctx, ibv_cq* cq, ibv_cq& visible);
  ~CompletionQueue();

  [[nodiscard]] ibv_cq* cq() const { return cq_; }

  // For the program.

  // As ibv_poll_cq on cq(). Defined in engine.h.
  [[gnu::always_inline]] inline int poll(ibv_cq* cq, int count, ibv_wc* wc);
  // Only the software side, for pollers that read the vendor's side themselves.
  int poll_emulated(int count, ibv_wc* wc);
  int poll_vendor(int count, ibv_wc* wc);
  // Returns whether the vendor's side must be polled before the software side, to make room there.
  bool vendor_goes_first() {
    return tight_.load(std::memory_order_relaxed) && notifier_.await_delivery();
  }
  // Looks at a completion of the vendor's. Returns false for one that the program must not see.
  bool inspect(const ibv_wc& wc);
  int arm(bool solicited_only);
  void note_event() {
    fired_.store(true, std::memory_order_relaxed);
    notifier_.note_event();
  }
  // By the device, or in software once the CQ is growable. Throws.
  void resize(int entries);
  [[nodiscard]] bool in_use();
  CqNotifier& notifier() { return notifier_; }

  // The CqTable calls these and resize(), under its own lock.

  // Null until make_growable().
  [[nodiscard]] GrowableCq* growable() const { return growable_.load(std::memory_order_acquire); }
  GrowableCq& make_growable(int vector);
  // Whether real queue pairs could fill the vendor's CQ and leave no room for a notification.
  void set_tight(bool tight) { tight_.store(tight, std::memory_order_relaxed); }

  // For engines, under their lock.

  // Whether a completion may go straight to the poller's array, with no event due and no older one.
  [[nodiscard]] bool takes_directly() const { return !has(kQueued | kArmed); }
  [[nodiscard]] bool has_queued() const { return has(kQueued); }
  // The first completion decides whether an event is due, so all have the same status.
  void push(std::span<const ibv_wc> completions, Solicited solicited);
  void push(const ibv_wc& wc, Solicited solicited) { push({&wc, 1}, solicited); }
  void emit(PollOutput& output, const ibv_wc& wc, Solicited solicited) {
    if (output.cq == this && output.next != output.end && takes_directly()) [[likely]] {
      *output.next++ = wc;
    } else {
      push(wc, solicited);
    }
  }
  // Ends a poll that found work at the poll context, and unlocks that.
  int finish_poll(PollContext& polling, int work, int count, ibv_wc* wc);
  // The same, with `process` in the place of the engine's own.
  template <typename Process>
  int finish_poll_with(PollContext& polling, int count, ibv_wc* wc, Process process);
  [[nodiscard]] Arming arming() const { return arming_.load(std::memory_order_relaxed); }
  // Raises the event if a completion that may have been solicited came since the arming.
  void notify_if_maybe_solicited();

  // For Engine.
  void attach(PollContext& polling);
  void detach(PollContext& polling);

 private:
  // Any flag keeps poll() off its fast path.
  enum Flag : uintptr_t {
    kQueued = 1 << 0,
    kArmed = 1 << 1,
    kOurTurn = 1 << 2,       // The vendor's side filled the last poll, so the other goes first.
    kNotOneEngine = 1 << 3,  // The CQ is attached to no engine, or to several.
    kGrowable = 1 << 4,
    kFlags = alignof(PollContext) - 1,
  };

  // A node of a list that only grows, so that pollers walk it with no lock.
  struct Source {
    std::atomic<PollContext*> polling{nullptr};
    std::atomic<Source*> next{nullptr};
    unsigned users = 0;
  };

  template <typename Visit>
  void for_each_engine(Visit visit);
  int poll_generally(int count, ibv_wc* wc);
  int arm_vendor(bool solicited_only);
  int after_vendor(int found, int count, ibv_wc* wc);
  int take_queued(int count, ibv_wc* wc);
  int filter(int count, ibv_wc* wc);
  [[nodiscard]] bool has(uintptr_t flags) const {
    return (state_.load(std::memory_order_relaxed) & flags) != 0;
  }
  void set(Flag flag, bool on);
  void choose_engine();
  void notify();
  void await_notifications();

  // The only poll context's address, and flags in its low bits.
  std::atomic<uintptr_t> state_{kNotOneEngine};
  int (*const vendor_poll_)(ibv_cq*, int, ibv_wc*);
  ibv_cq* const cq_;
  DeviceContext& ctx_;
  ibv_cq& visible_;
  std::atomic<bool> fired_{false};
  std::atomic<bool> tight_{false};
  std::unique_ptr<GrowableCq> growable_owner_;  // Before the notifier, which may use an extension.
  std::atomic<GrowableCq*> growable_{nullptr};
  CqNotifier notifier_;

  Lock lock_;  // Guards everything below. Taken after an engine's lock.
  Source sources_;
  int engine_count_ = 0;
  CompletionRing ring_;
  bool overrun_ = false;
  std::atomic<Arming> arming_{Arming::none};  // Also read without the lock.
  bool arming_assumed_ = false;
  bool maybe_solicited_ = false;
  bool notified_late_ = false;  // The last notification came after the arming had fired.
};

template <typename Process>
int CompletionQueue::finish_poll_with(PollContext& polling, int count, ibv_wc* wc,
                                      Process process) try {
  PollOutput output{.cq = this, .next = wc, .end = wc + count};
  {
    const Guard guard(polling.lock, std::adopt_lock);
    process(output);
  }
  const auto taken = static_cast<int>(output.next - wc);
  return has(kQueued) ? taken + take_queued(count - taken, output.next) : taken;
} catch (const std::exception& error) {
  return -errno_of(error);
}

}  // namespace verbshim
