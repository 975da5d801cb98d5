#pragma once

#include <unordered_set>

#include "emul/context/memory_mirror.h"
#include "emul/transport/wire.h"

namespace verbshim {

// The programs' keys are valid only on their own devices. These classes translate them for a direct
// connection that has a standby at one end or both. The pool's lock guards them.

// The end that is on a standby. It owns a registration of its send queue's inline data, and the
// list of the rkeys that the peer has been told.
class MirroredKeys {
 public:
  static constexpr size_t kMaxSges = 32;
  // No device gives out this key, so RDMA with it fails as it would have with the original.
  static constexpr uint32_t kInvalid = 0;

  // `pd` is the handle of the program's. Throws.
  MirroredKeys(MemoryMirror& mirror, uint32_t pd)
      : mirror_(mirror), original_pd_(pd), pd_(mirror.twin_of(pd)) {}

  [[nodiscard]] ibv_pd* pd() const { return pd_; }
  // Returns false if the standby does not take it.
  bool add_inline_data(std::span<std::byte> area);
  // Returns the SGEs with the standby's lkeys, valid until the next call, or null if it cannot
  // serve them.
  ibv_sge* translate(std::span<const ibv_sge> sges);

  // Is empty once a query has named a bad key, since hardware gives a peer no second guess.
  std::optional<wire::KeyAnswer> answer(uint32_t rkey);
  // Returns whether the peer knows this key, and must be told that it has gone.
  bool forget(uint32_t rkey) { return told_.erase(rkey) != 0; }

 private:
  MemoryMirror& mirror_;
  const uint32_t original_pd_;
  ibv_pd* const pd_;
  Owned<ibv_mr> inline_data_;
  std::array<ibv_sge, kMaxSges> translated_{};
  std::unordered_set<uint32_t> told_;
  bool has_refused_ = false;
};

// The end that posts RDMA to a standby. It owns the peer's answers, and asks for one key at a time.
class RemoteKeys {
 public:
  [[nodiscard]] std::optional<uint32_t> find(uint32_t rkey) const {
    const auto found = keys_.find(rkey);
    return found != keys_.end() ? std::optional(found->second) : std::nullopt;
  }
  // Returns false while an earlier query awaits its answer.
  bool begin_query(uint32_t rkey) {
    if (asked_) return false;
    asked_ = rkey;
    return true;
  }
  // Returns false for an answer to no query.
  bool on_answer(const wire::KeyAnswer& answer) {
    if (std::exchange(asked_, std::nullopt) != answer.rkey) return false;
    if (keys_.size() == kMaxKeys) keys_.clear();
    keys_[answer.rkey] = answer.standby_rkey;
    return true;
  }
  void forget(uint32_t rkey) { keys_.erase(rkey); }

 private:
  static constexpr size_t kMaxKeys = 1 << 16;

  std::unordered_map<uint32_t, uint32_t> keys_;
  std::optional<uint32_t> asked_;
};

}  // namespace verbshim
