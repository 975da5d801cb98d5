#pragma once

#include <vector>

#include "emul/completion_queue.h"
#include "emul/pool/wire.h"
#include "emul/queue_pair.h"

namespace verbshim {

// One posted send.
struct Request {
  // What keeps a request off the short way, which copies it into the next frame.
  enum Trait : uint8_t {
    kOperation = 1 << 0,  // RDMA or an atomic, which the device does.
    kLarge = 1 << 1,      // The device must read the payload.
    kFenced = 1 << 2,
    kFailed = 1 << 3,  // It will complete with `status` when its turn comes.
  };

  Request* next = nullptr;
  uint64_t wr_id = 0;
  wire::Message record{};  // All but the channel.
  uint32_t sequence = 0;
  uint8_t traits = 0;
  uint8_t sge_count = 0;
  bool is_inline = false;    // Its one SGE points into the send queue and has no key yet.
  bool is_ordinary = false;  // A small send from one SGE, with no trait, that has never gone out.
  bool transmitted = false;
  bool done = false;
  bool signalled = false;
  ibv_wr_opcode opcode = IBV_WR_SEND;
  ibv_wc_status status = IBV_WC_SUCCESS;
  uint32_t target = 0;  // XRC: the SRQ.
  uint32_t rkey = 0;
  uint64_t remote_address = 0;
  uint64_t compare_add = 0;
  uint64_t swap = 0;
  ibv_sge* sges = nullptr;
  std::byte* inline_data = nullptr;
};

class RequestFifo {
 public:
  [[nodiscard]] bool empty() const { return head_ == nullptr; }
  [[nodiscard]] Request* front() const { return head_; }

  void push_back(Request& request) {
    request.next = nullptr;
    (head_ == nullptr ? head_ : tail_->next) = &request;
    tail_ = &request;
  }
  Request& pop_front() { return *std::exchange(head_, head_->next); }
  // Moves the requests of `other` up to `last` behind these.
  void take_from(RequestFifo& other, Request& last) {
    (head_ == nullptr ? head_ : tail_->next) = std::exchange(other.head_, last.next);
    last.next = nullptr;
    tail_ = &last;
  }
  // Moves all of `earlier` in front of these.
  void prepend(RequestFifo& earlier) {
    if (earlier.empty()) return;
    earlier.tail_->next = head_;
    if (head_ == nullptr) tail_ = earlier.tail_;
    head_ = std::exchange(earlier.head_, nullptr);
  }

 private:
  Request* head_ = nullptr;
  Request* tail_ = nullptr;
};

// A queue pair's sends in posting order, which is the order of their completions.
class SendQueue {
 public:
  static constexpr uint32_t kMostInline = 1024;

  // Checks `cap` against the device, and writes back what it grants.
  SendQueue(const Device& device, CompletionQueue& cq, ibv_qp_cap& cap, bool signal_all);

  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] uint32_t room() const { return capacity_ - size_; }
  [[nodiscard]] uint32_t max_sge() const { return max_sge_; }
  [[nodiscard]] Request& front() const { return *head_; }
  [[nodiscard]] Request* after(Request* request) const {
    return ++request == end_ ? begin_ : request;
  }
  [[nodiscard]] Request* tail() const { return tail_; }

  // Returns an errno for a request that hardware would refuse at once.
  [[nodiscard]] int check(const ibv_send_wr& wr) const {
    if (static_cast<uint32_t>(wr.num_sge) > max_sge_) return EINVAL;
    return (wr.send_flags & IBV_SEND_INLINE) != 0 || wr.opcode != IBV_WR_SEND ? check_unusual(wr)
                                                                              : 0;
  }
  // The same for a batch, which must fit whole.
  [[nodiscard]] int check(std::span<const Work> batch) const;
  // Adds a checked request, for which there is room.
  Request& add(const ibv_send_wr& wr, const Regions& regions);

  // Hands the program the completions that are due. Returns the first error among them.
  ibv_wc_status retire(uint32_t qp_num, Harvest& harvest, bool stops_on_error);
  // Makes every request that is not done fail as flushed.
  void flush();
  void clear();
  [[nodiscard]] bool refers_to(uint32_t lkey) const;

  // Gives an inline request a key, so that the device can read it.
  void expose_inline(Request& request, const Device& device, ibv_pd* pd);

 private:
  [[nodiscard]] int check_unusual(const ibv_send_wr& wr) const;
  void add_unusual(Request& request, const ibv_send_wr& wr, const Regions& regions) const;

  CompletionQueue& cq_;
  const uint32_t capacity_;
  const uint32_t max_sge_;
  const uint32_t max_read_sge_;
  const uint32_t max_inline_;
  const bool has_atomics_;
  const unsigned always_flags_;
  uint32_t size_ = 0;
  std::vector<Request> ring_;
  std::vector<ibv_sge> sges_;
  std::vector<std::byte> inline_data_;
  Owned<ibv_mr> inline_region_;
  Request* begin_;
  Request* end_;
  Request* head_;
  Request* tail_;
};

[[gnu::always_inline]] inline Request& SendQueue::add(const ibv_send_wr& wr,
                                                      const Regions& regions) {
  Request& request = *std::exchange(tail_, after(tail_));
  ++size_;
  const unsigned flags = wr.send_flags | always_flags_;
  request.wr_id = wr.wr_id;
  request.record.kind = wire::Kind::message;
  request.record.flags = 0;
  request.traits = 0;
  request.sge_count = 1;
  request.is_inline = false;
  request.is_ordinary = true;
  request.signalled = (flags & IBV_SEND_SIGNALED) != 0;
  request.transmitted = false;
  request.done = false;
  request.opcode = wr.opcode;
  request.status = IBV_WC_SUCCESS;
  if (wr.opcode == IBV_WR_SEND && wr.num_sge == 1 && (flags & ~IBV_SEND_SIGNALED) == 0 &&
      wr.sg_list->length <= wire::kMostCopied && !regions.any_unreachable()) [[likely]] {
    *request.sges = *wr.sg_list;
    request.record.length = wr.sg_list->length;
  } else {
    add_unusual(request, wr, regions);
  }
  return request;
}

}  // namespace verbshim
