#pragma once

#include "emul/srq/lender.h"
#include "emul/srq/qp_error_monitor.h"

namespace verbshim {

// Keeps each member's real RQ filled to its depth, from buffers that are pinned already. It never
// sleeps. The ReceiveQueue's lock guards it.
class Refiller {
 public:
  using PostRecv = int (*)(ibv_qp*, ibv_recv_wr*, ibv_recv_wr**);

  Refiller(PostRecv post_recv, RecvWqeQueue& entries, MemberTable& members, Lender& lender,
           QpErrorMonitor& monitor)
      : post_recv_(post_recv),
        entries_(entries),
        members_(members),
        lender_(lender),
        monitor_(monitor) {}

  // The fast path: the slot's message has been copied, and the member's counts stand.
  void repost(Slot& slot) {
    if (post_recv_(slot.member->qp, &slot.wr, &refused_) != 0) [[unlikely]] {
      retry_repost(slot);
    }
  }
  // The same for slots of one member, linked through their requests.
  void repost_chain(Slot& first);
  // The slot is no longer counted as posted, and its message has been dealt with.
  void recycle(Slot& slot);
  void release(Slot& slot);

  void refill(Member& member);
  // After a post, and after more memory has been pinned.
  void refill_needy();
  void refill_awaiting();

  // The queue pair has been reset, and what was posted may yet complete.
  void mark_stale(Member& member);
  // A stale slot has taken a message for the member's new connection.
  static void adopt(Slot& slot);
  void release_stale(Member& member);

  // From now on every message takes the slow path.
  void forbid_fast_path();

 private:
  [[gnu::cold]] void retry_repost(Slot& slot) noexcept;
  [[nodiscard]] bool has_entry_for(const Member& member) const;
  bool fill(Member& member);
  bool post(Member& member, Slot& slot);
  [[nodiscard]] uint32_t fast_path_above(const Member& member) const;

  const PostRecv post_recv_;
  ibv_recv_wr* refused_ = nullptr;  // For the vendor to write; nothing reads it.
  RecvWqeQueue& entries_;
  MemberTable& members_;
  Lender& lender_;
  QpErrorMonitor& monitor_;
  bool fast_path_allowed_ = true;
};

}  // namespace verbshim
