#pragma once

#include <cstring>
#include <span>

#include "emul/context/async_events.h"
#include "emul/context/regions.h"

namespace verbshim {

inline constexpr uint32_t kMaxReceiveSge = 32;
inline constexpr uint32_t kGrhBytes = 40;

// One posted receive. Its SGEs follow it in memory; with none, an empty one does.
struct Receive {
  uint64_t wr_id;
  uint32_t sge_count;
  uint32_t length;  // Of all SGEs, at most UINT32_MAX.

  [[nodiscard]] const ibv_sge* sges() const { return reinterpret_cast<const ibv_sge*>(this + 1); }
  ibv_sge* sges() { return reinterpret_cast<ibv_sge*>(this + 1); }
};

// A receive that has left the queue to be posted on a real queue pair.
struct Loan {
  Receive receive;
  std::array<ibv_sge, kMaxReceiveSge> sges;
};

// Owns the receive WQEs that the program has posted, oldest first. This folder calls them the SRQ's
// entries. The ReceiveQueue's lock guards it.
class RecvWqeQueue {
 public:
  // `srq` is the element of the limit event; null for a queue pair's own queue.
  RecvWqeQueue(uint32_t capacity, uint32_t max_sge, AsyncEvents& events, ibv_srq* srq);

  [[nodiscard]] uint32_t size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] uint32_t capacity() const { return capacity_; }
  [[nodiscard]] uint32_t max_sge() const { return max_sge_; }
  [[nodiscard]] uint32_t loaned() const { return capacity_ - room_; }
  [[nodiscard]] uint32_t outstanding() const { return size_ + loaned(); }
  [[nodiscard]] bool is_shared() const { return srq_ != nullptr; }
  [[nodiscard]] bool full() const { return size_ >= room_; }
  [[nodiscard]] const Receive& front() const { return head_->receive; }

  // Writes the next entry, which commit() then adds.
  const Receive& prepare(const ibv_recv_wr& wr);
  void commit() {
    tail_ = tail_->next;
    ++size_;
  }
  // Both at once, for a request with one SGE.
  void add_single(const ibv_recv_wr& wr) {
    const ibv_sge& sge = *wr.sg_list;
    Receive& entry = tail_->receive;
    commit();
    entry.sge_count = 1;
    entry.length = sge.length;
    entry.sges()[0] = sge;
    entry.wr_id = wr.wr_id;
  }
  void pop_front() {
    head_ = head_->next;
    --size_;
  }
  // As pop_front(), and raises the limit event if that is due.
  void consume() {
    pop_front();
    if (size_ < limit_) [[unlikely]] {
      check_limit();
    }
  }
  void resize(uint32_t capacity);
  // The length of the longest entry, or of the first one that is longer than `enough`.
  [[nodiscard]] uint32_t longest(uint32_t enough) const;

  [[nodiscard]] uint32_t limit() const { return limit_; }
  void set_limit(uint32_t limit) { limit_ = limit; }

  // A loan counts against the capacity until it is settled or returned.
  void lend(Loan& loan);
  void settle();
  void give_back(const Loan& loan);

  // The oldest entries may also be posted on one real queue pair, which then has the whole queue.
  [[nodiscard]] bool is_reserved() const { return unposted_ != nullptr; }
  void reserve() { unposted_ = head_; }
  void release() {
    unposted_ = nullptr;
    preposted_ = 0;
  }
  [[nodiscard]] uint32_t preposted() const { return preposted_; }
  [[nodiscard]] const Receive& first_unposted() const { return unposted_->receive; }
  void note_preposted() {
    unposted_ = unposted_->next;
    ++preposted_;
  }
  void consume_preposted() {
    --preposted_;
    consume();
  }

 private:
  // Linked, so that a step needs no test for the end. Room for the SGEs follows each.
  struct Cell {
    Cell* previous;
    Cell* next;
    Receive receive;
  };

  void check_limit();

  uint32_t size_ = 0;
  uint32_t limit_ = 0;
  uint32_t room_;  // The capacity less the loans.
  uint32_t capacity_;
  uint32_t max_sge_;
  AsyncEvents* events_;
  ibv_srq* srq_;
  std::vector<std::byte> storage_;
  Cell* head_;
  Cell* tail_;
  Cell* unposted_ = nullptr;
  uint32_t preposted_ = 0;
};

// Copies `data` into a receive from `offset` on, with the checks that hardware makes. As there,
// only the bytes that are written must be covered by a valid key.
ibv_wc_status scatter(const Regions& regions, uint32_t pd, const Receive& receive, uint32_t offset,
                      std::span<const std::byte> data);

}  // namespace verbshim
