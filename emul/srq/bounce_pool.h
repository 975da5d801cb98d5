#pragma once

#include <list>

#include "common/counters.h"
#include "common/list.h"
#include "emul/srq/recv_wqe_queue.h"

namespace verbshim {

struct Member;
struct Chunk;
struct Held;     // Tags a member's slots, and the free ones.
struct Waiting;  // Tags slots whose message waits for the program to post a receive.

// A receive posted on a member's real queue pair: a staged buffer of the plugin's, or a loan.
struct Slot : Link<Held>, Link<Waiting> {
  Member* member = nullptr;
  ibv_recv_wr wr{};               // Ready to post; its wr_id points here.
  std::array<ibv_sge, 2> sges{};  // Its own buffer, then the overflow buffer if there is one.
  Chunk* chunk = nullptr;         // Null for a loan.
  std::unique_ptr<Loan> loan;     // Null for a staged buffer.
  bool loan_open = false;         // The entry has neither completed nor gone back.
  bool stale = false;             // It was posted before a reset.
  bool overwritten = false;       // Another message used the overflow buffer at the same time.
  uint64_t mark = 0;              // See write_marks.h.
  ibv_wc arrival{};               // Its completion, while it waits.

  [[nodiscard]] uint32_t size() const { return sges[0].length; }
  [[nodiscard]] std::byte* data(size_t sge = 0) const {
    return reinterpret_cast<std::byte*>(sges[sge].addr);
  }
};

// Pinned memory that counts as staged.
class StagedMemory : public PinnedBuffer, NonCopyable {
 public:
  StagedMemory(const Device& device, ibv_pd* pd, size_t length);
  ~StagedMemory();
};

// One registration, cut into buffers of one size. Making and destroying one can take milliseconds,
// so neither is done under a data-path lock.
struct Chunk {
  Chunk(const Device& device, ibv_pd* pd, uint32_t size, uint32_t count,
        std::shared_ptr<StagedMemory> overflow_buffer);

  StagedMemory memory;
  std::shared_ptr<StagedMemory> overflow;
  std::vector<Slot> slots;
  uint32_t in_use = 0;
  bool retired = false;  // The pool has moved on to another size.
};

// Owns the staged buffers of one receive queue in one protection domain. The queue's lock guards
// it.
//
// A buffer can continue into an overflow buffer that all of them share, which takes a message for
// an entry that is larger than any posted when the buffer was. A device writes an RC message from
// front to back, so one that has reached the overflow buffer has first overwritten the mark at the
// end of its own. That is how two such messages at once are found out.
class BouncePool : NonCopyable {
 public:
  // Buffers that members are waiting for.
  struct Order {
    uint32_t wanted = 0;
    uint32_t required = 0;  // Those of them without which a member cannot work.
  };

  BouncePool(ibv_pd* domain, ibv_qp_type qp_type, Counter& pinned)
      : pd(domain), type(qp_type), pinned_(pinned) {}

  ibv_pd* const pd;
  const ibv_qp_type type;
  uint32_t members = 0;

  [[nodiscard]] uint32_t buffer_size() const { return size_; }
  [[nodiscard]] uint64_t bytes() const { return bytes_; }
  [[nodiscard]] const std::shared_ptr<StagedMemory>& overflow() const { return overflow_; }

  // Replaces one member's order.
  void change_order(Order& order, Order next);
  // The part of all orders that the free buffers do not cover.
  [[nodiscard]] Order shortfall() const;

  // Retires the present chunks: their buffers are not handed out again.
  void set_size(uint32_t size);
  // Takes the chunks, which have the present size. Later ones share their overflow buffer.
  void add(std::list<Chunk>& chunks);
  // Moves the chunks that are retired and empty to `unused`; with `spare`, also those not ordered.
  void remove_unused(bool spare, std::list<Chunk>& unused);
  [[nodiscard]] bool has_empty_retired_chunk() const { return has_empty_retired_chunk_; }

  // Returns null if none is free, or all that are free are required and this one is not.
  Slot* acquire(bool required);
  void release(Slot& slot);

  // Whether a message of this length has touched the mark.
  static bool reaches_mark(const Slot& slot, uint32_t length) {
    return slot.wr.num_sge == 2 && length > slot.size() - sizeof(uint64_t);
  }
  // Called once such a message has been copied or dropped. Returns whether its overflow was whole.
  bool finish_overflow(Slot& slot);

 private:
  void count_bytes();

  Counter& pinned_;
  uint32_t size_ = 0;
  uint64_t bytes_ = 0;
  Order ordered_;
  uint32_t free_count_ = 0;
  bool has_empty_retired_chunk_ = false;
  std::shared_ptr<StagedMemory> overflow_;
  List<Slot, Held> free_;
  std::list<Chunk> chunks_;
};

}  // namespace verbshim
