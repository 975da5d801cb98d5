#pragma once

#include "emul/progress/engine.h"
#include "hooks/cq_ex.h"
#include "hooks/cq_proxy.h"

namespace verbshim {

// The software side of one of the program's CQs, made when an emulated object first uses it or when
// it grows in software. The CqTable's lock guards the making of `extended`.
struct ShadowCq : CompletionQueue {
  using CompletionQueue::CompletionQueue;

  std::unique_ptr<ExtendedPoller> extended;
};

// How a CQ was made.
struct CqOrigin {
  int vector = 0;
  bool extended = false;           // By the vendor's ibv_create_cq_ex().
  bool has_device_fields = false;  // Such as a timestamp, which ibv_poll_cq() does not give.
  bool may_skip_locks = false;     // So only the program's threads may touch it.
};

// Owns the shadows and proxies of the program's CQs. Calls take CQs as the program knows them.
class CqTable {
 public:
  // Counts a work queue's completions against the real CQ that it must be made with.
  class Claim : NonCopyable {
   public:
    Claim(CqTable& table, ibv_cq* cq, uint64_t completions, bool needs_locks);
    ~Claim();

    [[nodiscard]] ibv_cq* real() const { return real_; }

   private:
    CqTable& table_;
    ibv_cq* const cq_;
    const uint64_t completions_;
    ibv_cq* real_ = nullptr;
  };

  explicit CqTable(DeviceContext& ctx) : ctx_(ctx) {}

  // Finds a real CQ's shadow, with no lock, by its kernel handle, which is a small number.
  [[nodiscard]] ShadowCq* find(uint32_t handle) const {
    if (handle < kFirstSlots) [[likely]] {
      return first_slots_[handle].load(std::memory_order_acquire);
    }
    if (handle >= size_.load(std::memory_order_acquire)) return nullptr;
    return slots_.load(std::memory_order_acquire)[handle].load(std::memory_order_acquire);
  }
  static constexpr uint32_t kFirstSlots = 256;

  void note(ibv_cq* cq, const CqOrigin& origin);
  ibv_cq* make_proxy(int entries, ibv_comp_channel* channel, int vector);
  // Makes the shadow at first need.
  ShadowCq& shadow(ibv_cq* cq);
  // Returns the device's errno, or EOPNOTSUPP for a CQ that has already grown in software.
  int resize_by_device(ibv_cq* cq, int entries);
  // Returns whether posts must now make room in the CQ.
  bool resize_in_software(ibv_cq* cq, int entries);
  void destroy(ibv_cq* cq);
  void clear() { entries_.clear(); }

 private:
  using Slots = std::vector<std::atomic<ShadowCq*>>;

  struct Entry {
    ibv_cq* real = nullptr;
    CqOrigin origin;
    uint64_t real_size = 0;
    uint64_t committed = 0;  // The completions that the queue pairs on `real` can have at once.
    unsigned claims = 0;
    std::unique_ptr<CqProxy> proxy;
    std::unique_ptr<ShadowCq> shadow;
  };

  Entry& entry_of(ibv_cq* cq);
  ShadowCq& shadow_of(ibv_cq* cq, Entry& entry);
  static bool update_pressure(const ibv_cq* cq, Entry& entry);
  std::atomic<ShadowCq*>& slot(uint32_t handle) {
    return handle < kFirstSlots ? first_slots_[handle] : slots_.load()[handle];
  }

  DeviceContext& ctx_;
  // Programs make their CQs early, and a slot in place saves each poll two loads.
  std::array<std::atomic<ShadowCq*>, kFirstSlots> first_slots_{};
  std::atomic<uint32_t> size_{0};
  std::atomic<std::atomic<ShadowCq*>*> slots_{nullptr};

  // Guards changes to the slots, and what follows. No data path takes it, and it comes before the
  // locks of a CQ.
  Lock lock_;
  std::vector<Slots> generations_;  // Outgrown ones stay, since pollers may be reading them.
  std::unordered_map<const ibv_cq*, Entry> entries_;
};

}  // namespace verbshim
