#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "emul/engine.h"
#include "hooks/cq_ex.h"

namespace verbshim {

// One of the program's CQs that an emulated object uses or has used.
struct ShadowCq : CompletionQueue {
  using CompletionQueue::CompletionQueue;

  std::unique_ptr<ExtendedPoller> extended;
};

// Finds a CQ's shadow, with no lock, by its kernel handle: a small number unique in the context.
class CqTable {
 public:
  explicit CqTable(Host& host) : host_(host) {}

  [[nodiscard]] ShadowCq* find(uint32_t handle) const {
    if (handle < first_slots_.size()) [[likely]] {
      return first_slots_[handle].load(std::memory_order_acquire);
    }
    if (handle >= size_.load(std::memory_order_acquire)) return nullptr;
    return slots_.load(std::memory_order_acquire)[handle].load(std::memory_order_acquire);
  }

  void note_extended(ibv_cq_ex* cq);
  // Makes the shadow at first need.
  ShadowCq& shadow(ibv_cq* cq);
  void destroy(ibv_cq* cq);
  void clear() { shadows_.clear(); }

 private:
  using Slots = std::vector<std::atomic<ShadowCq*>>;

  std::atomic<ShadowCq*>& slot(uint32_t handle) {
    return handle < first_slots_.size() ? first_slots_[handle] : slots_.load()[handle];
  }

  Host& host_;
  // Programs make their CQs early, and a slot in place saves each poll two loads.
  std::array<std::atomic<ShadowCq*>, 256> first_slots_{};
  std::atomic<uint32_t> size_{0};
  std::atomic<std::atomic<ShadowCq*>*> slots_{nullptr};

  Lock lock_;                       // A leaf. Guards changes to the slots, and the containers.
  std::vector<Slots> generations_;  // Outgrown ones stay, since pollers may be reading them.
  std::unordered_set<const ibv_cq*> extended_;
  std::unordered_map<const ibv_cq*, std::unique_ptr<ShadowCq>> shadows_;
};

}  // namespace verbshim
