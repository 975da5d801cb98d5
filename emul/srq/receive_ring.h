#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstring>
#include <span>
#include <vector>

#include "emul/regions.h"

namespace verbshim {

inline constexpr uint32_t kMaxReceiveSge = 32;

// One posted receive. Its SGEs follow it in memory.
struct Receive {
  uint64_t wr_id;
  uint32_t sge_count;
  uint32_t length;  // Of all SGEs, at most UINT32_MAX.

  [[nodiscard]] const ibv_sge* sges() const { return reinterpret_cast<const ibv_sge*>(this + 1); }
  ibv_sge* sges() { return reinterpret_cast<ibv_sge*>(this + 1); }
};
static_assert(sizeof(Receive) == sizeof(ibv_sge));

// A receive that has left the ring to be posted on a real queue pair.
struct Loan {
  Receive receive;
  std::array<ibv_sge, kMaxReceiveSge> sges;
};

// The program's posted receives, oldest first.
class ReceiveRing {
 public:
  ReceiveRing(uint32_t capacity, uint32_t max_sge);

  [[nodiscard]] uint32_t size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] uint32_t capacity() const { return capacity_; }
  [[nodiscard]] uint32_t max_sge() const { return max_sge_; }
  [[nodiscard]] uint32_t loaned() const { return capacity_ - room_; }
  [[nodiscard]] bool full() const { return size_ >= room_; }
  [[nodiscard]] const Receive& front() const { return *head_; }

  // Writes the next entry, which commit() then adds.
  const Receive& prepare(const ibv_recv_wr& wr) {
    return wr.num_sge == 1 ? prepare_single(wr) : prepare_list(wr);
  }
  const Receive& prepare_single(const ibv_recv_wr& wr) {
    Receive& entry = *tail_;
    const ibv_sge& sge = *wr.sg_list;
    entry = {.wr_id = wr.wr_id, .sge_count = 1, .length = sge.length};
    entry.sges()[0] = sge;
    return entry;
  }
  void commit() {
    tail_ = after(tail_);
    ++size_;
  }
  void pop_front() {
    head_ = after(head_);
    --size_;
  }
  void pop_back();
  void resize(uint32_t capacity);

  // A loan keeps its place in the capacity until it is settled or returned.
  void lend(Loan& loan);
  void settle() { ++room_; }
  void give_back(const Loan& loan);

 private:
  const Receive& prepare_list(const ibv_recv_wr& wr);
  [[nodiscard]] Receive* after(Receive* entry) const {
    entry = reinterpret_cast<Receive*>(reinterpret_cast<std::byte*>(entry) + stride_);
    return entry == end_ ? begin_ : entry;
  }
  [[nodiscard]] Receive* before(Receive* entry) const {
    return (entry == begin_ ? end_ : entry) - (max_sge_ + 1);
  }

  uint32_t size_ = 0;
  uint32_t room_;  // The capacity less the loans.
  uint32_t capacity_;
  uint32_t max_sge_;
  size_t stride_;
  std::vector<Receive> cells_;
  Receive* begin_;
  Receive* end_;
  Receive* head_;
  Receive* tail_;
};

ibv_wc_status scatter_list(const Regions& regions, uint32_t pd, const Receive& receive,
                           uint32_t offset, std::span<const std::byte> data);

// Copies `data` into a receive from `offset` on, with the checks that hardware makes. As there,
// only the bytes that are written must be covered by a valid key.
inline ibv_wc_status scatter(const Regions& regions, uint32_t pd, const Receive& receive,
                             uint32_t offset, std::span<const std::byte> data) {
  const auto end = static_cast<uint32_t>(offset + data.size());
  if (receive.sge_count == 1 && end <= receive.length) [[likely]] {
    if (std::byte* to = regions.locate<true>(receive.sges()[0], end, pd)) [[likely]] {
      memcpy(to + offset, data.data(), data.size());
      return IBV_WC_SUCCESS;
    }
  }
  return scatter_list(regions, pd, receive, offset, data);
}

}  // namespace verbshim
