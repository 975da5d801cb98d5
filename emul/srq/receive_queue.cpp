// The verbs that the program calls on a receive queue.
#include "emul/srq/receive_queue.h"

namespace verbshim {

[[gnu::noinline]] int ReceiveQueue::post_contended(ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  polling().lock.lock();
  return finish_post(wr, bad_wr);
}

// Called with the poll context locked, and unlocks it.
[[gnu::noinline]] int ReceiveQueue::finish_post(ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  PollContext& polling = this->polling();
  for (; wr != nullptr && is_fast(*wr, polling); wr = wr->next) entries().add_single(*wr);
  for (; wr != nullptr && has_fast_size(polling) &&
         static_cast<uint32_t>(wr->num_sge) <= entries().max_sge() &&
         entries().prepare(*wr).length < fast_length_;
       wr = wr->next) {
    entries().commit();
  }
  return wr == nullptr ? polling.lock.unlock_returning(0) : post_slowly(wr, bad_wr);
}

// The same, for a chain whose first request needs more than room in the queue.
[[gnu::noinline]] int ReceiveQueue::post_slowly(ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  std::unique_lock guard(polling().lock, std::adopt_lock);
  int error = 0;
  try {
    while (wr != nullptr && (error = admit(*wr)) == 0) wr = wr->next;
  } catch (const std::exception& failure) {
    error = errno_of(failure);
  }
  if (error != 0) *bad_wr = wr;
  try {
    receiver_.use_new_entries();
  } catch (const std::exception&) {
    // Only raising an event can fail here, and the entries are in the queue.
  }
  open_fast_path();
  if (waiter_ == nullptr) return error;

  // The pool's lock comes before this one.
  PollContext& waiter = *std::exchange(waiter_, nullptr);
  guard.unlock();
  const Guard pool_guard(waiter.lock);
  if (waiter.engine != nullptr) waiter.engine->receives_posted();
  return error;
}

inline int ReceiveQueue::admit(const ibv_recv_wr& wr) {
  // Hardware would have freed the entries of messages that have arrived, and would have dropped
  // the datagrams that came while there was none.
  if (entries().full() || receiver_.may_owe_drops()) {
    receiver_.use_new_entries();
    receiver_.progress();
  }
  if (entries().full()) return ENOMEM;
  if (static_cast<uint32_t>(wr.num_sge) > entries().max_sge()) return EINVAL;
  const Receive& entry = entries().prepare(wr);
  if (!receiver_.is_ready_for(entry)) [[unlikely]] {
    return admit_after_preparing(wr);
  }
  entries().commit();
  receiver_.note_post(entry);
  return 0;
}

[[gnu::noinline]] int ReceiveQueue::admit_after_preparing(const ibv_recv_wr& wr) {
  receiver_.use_new_entries();
  // The control lock comes before this one.
  const Unlocked unlocked(polling().lock);
  ControlSection section(polling());
  // Other threads may post, and overwrite a prepared entry, whenever the lock is let go.
  while (!entries().full()) {
    const Receive& entry = entries().prepare(wr);
    if (receiver_.is_ready_for(entry)) {
      entries().commit();
      receiver_.note_post(entry);
      receiver_.use_new_entries();
      return 0;
    }
    Loan copy{.receive = entry, .sges = {}};
    std::copy_n(entry.sges(), entry.sge_count, copy.sges.begin());
    receiver_.prepare_for(section, copy.receive);
  }
  return ENOMEM;
}

void ReceiveQueue::open_fast_path() {
  const BounceReceiver::FastPosts fast = receiver_.fast_posts();
  polling().fast_post_sizes = fast.depth - std::min(fast.depth, entries().loaned() + 1);
  fast_length_ = static_cast<uint32_t>(std::min<uint64_t>(fast.below_length, UINT32_MAX));
}

void ReceiveQueue::modify(const ibv_srq_attr& attr, int mask) {
  ControlSection section(polling());
  receiver_.progress();
  if ((mask & ~(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT)) != 0) fail(EINVAL);
  if ((mask & IBV_SRQ_LIMIT) != 0 && attr.srq_limit > entries().capacity()) fail(EINVAL);
  if ((mask & IBV_SRQ_MAX_WR) != 0) {
    if (attr.max_wr == 0 || attr.max_wr > max_srq_entries(ctx().device, ctx().options) ||
        attr.max_wr < entries().limit() || attr.max_wr < entries().outstanding()) {
      fail(EINVAL);
    }
    receiver_.resize(section, attr.max_wr);
  }
  if ((mask & IBV_SRQ_LIMIT) != 0) receiver_.set_limit(attr.srq_limit);
}

ibv_srq_attr ReceiveQueue::query() {
  const Guard guard(polling().lock);
  receiver_.progress();
  return {.max_wr = entries().capacity(),
          .max_sge = entries().max_sge(),
          .srq_limit = entries().limit()};
}

void ReceiveQueue::flush(CompletionQueue* cq, uint32_t qp_num) {
  const Guard guard(polling().lock);
  // Another thread is taking the entries back from the device, and flushes them afterwards.
  if (entries().is_reserved()) return;
  for (; !entries().empty(); entries().pop_front()) {
    if (cq != nullptr) {
      cq->push(failed_completion(entries().front().wr_id, IBV_WC_WR_FLUSH_ERR, qp_num),
               Solicited::yes);
    }
  }
}

}  // namespace verbshim
