#pragma once

#include "emul/srq/bounce_receiver.h"

namespace verbshim {

// An SRQ, an XRC SRQ or an RD queue pair's own queue, as the program and the pool see it. Its
// receiver's poll context has the lock that guards everything, and each public call takes it.
class ReceiveQueue {
 public:
  class Run;
  class Reservation;

  // `srq` is the element of the limit event; null for a queue pair's own queue.
  ReceiveQueue(DeviceContext& ctx, ibv_pd* pd, uint32_t max_wr, uint32_t max_sge, ibv_srq* srq)
      : receiver_(ctx, pd, max_wr, max_sge, srq) {}

  [[nodiscard]] DeviceContext& ctx() const { return receiver_.ctx(); }
  [[nodiscard]] ibv_pd* pd() const { return receiver_.pd(); }
  BounceReceiver& receiver() { return receiver_; }

  // For the program.

  [[gnu::always_inline]] inline int post(ibv_recv_wr* wr, ibv_recv_wr** bad_wr);
  void modify(const ibv_srq_attr& attr, int mask);
  ibv_srq_attr query();
  // Completes every entry as flushed, or drops them all if `cq` is null.
  void flush(CompletionQueue* cq, uint32_t qp_num);

  // For the pool, which holds its own lock. After `empty` it hears of the next post.

  enum class Outcome : uint8_t { done, empty, out_of_reach, too_long, bad_memory };
  struct Arrival {
    CompletionQueue& cq;
    ibv_wc& wc;  // All but wr_id and status; byte_len counts the GRH.
    const std::byte* grh;
    Solicited solicited;
  };
  // Sets `left` to the number of entries that remain.
  Outcome deliver(const Arrival& arrival, std::span<const std::byte> payload, Engine& caller,
                  PollOutput& output, uint32_t& left);
  // Takes the oldest entry for a message that the device will write. The loan's SGEs cover just
  // the payload; the entry itself is kept in `original` for give_back().
  Outcome borrow(const Arrival& arrival, uint32_t length, Engine& caller, PollOutput& output,
                 Loan& original, Loan& target);
  // Completes a loan, and returns the number of entries that remain.
  uint32_t settle(const Arrival& arrival, PollOutput& output);
  void give_back(const Loan& original);
  uint32_t available(Engine& caller);

 private:
  [[nodiscard]] PollContext& polling() const { return receiver_.polling(); }
  RecvWqeQueue& entries() { return receiver_.entries(); }

  // One compare rules out an empty queue, a full one, one deeper than before, and anything that
  // waits for a post.
  [[nodiscard]] bool has_fast_size(const PollContext& polling) const {
    return receiver_.entries().size() - 1 < polling.fast_post_sizes;
  }
  [[nodiscard]] bool is_fast(const ibv_recv_wr& wr, const PollContext& polling) const {
    return has_fast_size(polling) && wr.num_sge == 1 && wr.sg_list->length < fast_length_;
  }
  int post_contended(ibv_recv_wr* wr, ibv_recv_wr** bad_wr);
  int finish_post(ibv_recv_wr* wr, ibv_recv_wr** bad_wr);
  int post_slowly(ibv_recv_wr* wr, ibv_recv_wr** bad_wr);
  int admit(const ibv_recv_wr& wr);
  int admit_after_preparing(const ibv_recv_wr& wr);
  void open_fast_path();

  void await_post(Engine& caller);
  Outcome wait_for_entry(Engine& caller);
  Outcome refuse(const Arrival& arrival, ibv_wc_status status, PollOutput& output);

  BounceReceiver receiver_;
  uint32_t fast_length_ = 0;       // Only a shorter entry takes the fast path.
  PollContext* waiter_ = nullptr;  // The pool, if it waits for a post.
};

// Calls nothing but at its end, so that it needs no stack frame.
inline int ReceiveQueue::post(ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  PollContext& polling = this->polling();
  if (!polling.lock.try_lock()) [[unlikely]] {
    return post_contended(wr, bad_wr);
  }
  if (wr == nullptr || wr->next != nullptr || !is_fast(*wr, polling)) [[unlikely]] {
    return finish_post(wr, bad_wr);
  }
  entries().add_single(*wr);
  return polling.lock.unlock_returning(0);
}

}  // namespace verbshim
