#pragma once

#include <list>
#include <memory>
#include <vector>

#include "emul/counters.h"
#include "emul/device.h"
#include "emul/list.h"
#include "emul/srq/receive_ring.h"

namespace verbshim {

struct Member;
struct Chunk;
struct Held;     // By a member, or free.
struct Waiting;  // For the program to post a receive.

// A receive posted on a member's real queue pair: a buffer of the plugin's, or a loan.
struct Slot : Link<Held>, Link<Waiting> {
  ibv_recv_wr wr{};  // Ready to post; its wr_id points here.
  ibv_sge sge{};
  Member* member = nullptr;
  Chunk* chunk = nullptr;      // Null for a loan.
  std::unique_ptr<Loan> loan;  // Null for a staged buffer.
  bool loan_open = false;
  ibv_wc arrival{};  // While it waits.

  [[nodiscard]] const std::byte* data() const { return reinterpret_cast<std::byte*>(sge.addr); }
};

// One registration, cut into staged buffers of one size.
struct Chunk {
  Chunk(const Device& device, ibv_pd* pd, uint32_t size, uint32_t count);

  PinnedBuffer memory;
  std::vector<Slot> slots;
  uint32_t in_use = 0;
};

// The staged buffers of one receive queue in one protection domain.
class Staging {
 public:
  Staging(const Device& device, ibv_pd* domain, bool for_datagrams, Counter& pinned)
      : pd(domain), datagrams(for_datagrams), device_(device), pinned_(pinned) {}
  ~Staging();
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  ibv_pd* const pd;
  const bool datagrams;
  uint32_t members = 0;

  [[nodiscard]] uint32_t buffer_size() const { return size_; }
  [[nodiscard]] uint64_t bytes() const { return bytes_; }

  // Moves to larger buffers, with one ready for each member, or throws and changes nothing.
  // The smaller ones are freed as they come back.
  void grow_buffers(uint32_t size);
  // Returns null if a new registration would exceed `allowance` bytes; throws if one fails.
  Slot* acquire(uint64_t allowance);
  void release(Slot& slot);

 private:
  void add_chunk(uint32_t size, uint32_t count);
  void free_if_outgrown(Chunk& chunk);

  const Device& device_;
  Counter& pinned_;
  uint32_t size_ = 0;
  uint64_t bytes_ = 0;
  List<Slot, Held> free_;
  std::list<Chunk> chunks_;
};

}  // namespace verbshim
