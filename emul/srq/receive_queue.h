#pragma once

#include "emul/srq/bounce_receiver.h"

namespace verbshim {

// An SRQ, an XRC SRQ or an RD queue pair's own queue, as the program and the pool see it. Its
// receiver's gate has the lock that guards everything, and each public call takes it.
class ReceiveQueue {
 public:
  class Run;

  // `srq` is the element of the limit event; null for a queue pair's own queue.
  ReceiveQueue(Host& host, ibv_pd* pd, uint32_t max_wr, uint32_t max_sge, ibv_srq* srq)
      : receiver_(host, pd, max_wr, max_sge, srq) {}

  [[nodiscard]] Host& host() const { return receiver_.host(); }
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
                  Harvest& harvest, uint32_t& left);
  // Takes the oldest entry for a message that the device will write. The loan's SGEs cover just
  // the payload; the entry itself is kept in `original` for give_back().
  Outcome borrow(const Arrival& arrival, uint32_t length, Engine& caller, Harvest& harvest,
                 Loan& original, Loan& target);
  // Completes a loan, and returns the number of entries that remain.
  uint32_t settle(const Arrival& arrival, Harvest& harvest);
  void give_back(const Loan& original);
  uint32_t available(Engine& caller);

 private:
  [[nodiscard]] Gate& gate() const { return receiver_.gate(); }
  RecvWqeQueue& entries() { return receiver_.entries(); }

  // One compare rules out an empty queue, a full one, one deeper than before, and anything that
  // waits for a post.
  [[nodiscard]] bool has_fast_size(const Gate& gate) const {
    return receiver_.entries().size() - 1 < gate.fast_post_sizes;
  }
  [[nodiscard]] bool is_fast(const ibv_recv_wr& wr, const Gate& gate) const {
    return has_fast_size(gate) && wr.num_sge == 1 && wr.sg_list->length < fast_length_;
  }
  int post_contended(ibv_recv_wr* wr, ibv_recv_wr** bad_wr);
  int finish_post(ibv_recv_wr* wr, ibv_recv_wr** bad_wr);
  int post_slowly(ibv_recv_wr* wr, ibv_recv_wr** bad_wr);
  int admit(const ibv_recv_wr& wr);
  int admit_after_preparing(const ibv_recv_wr& wr);
  void open_fast_path();

  void await_post(Engine& caller);
  Outcome wait_for_entry(Engine& caller);
  Outcome refuse(const Arrival& arrival, ibv_wc_status status, Harvest& harvest);

  BounceReceiver receiver_;
  uint32_t fast_length_ = 0;  // Only a shorter entry takes the fast path.
  Gate* waiter_ = nullptr;    // The pool, if it waits for a post.
};

// Calls nothing but at its end, so that it needs no stack frame.
inline int ReceiveQueue::post(ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  Gate& gate = this->gate();
  if (!gate.lock.try_lock()) [[unlikely]] {
    return post_contended(wr, bad_wr);
  }
  if (wr == nullptr || wr->next != nullptr || !is_fast(*wr, gate)) [[unlikely]] {
    return finish_post(wr, bad_wr);
  }
  entries().add_single(*wr);
  return gate.lock.unlock_returning(0);
}

}  // namespace verbshim
