#pragma once

#include "emul/srq/member.h"

namespace verbshim {

// The members of one receive queue. The queue's lock guards it.
class MemberTable {
 public:
  explicit MemberTable(PollContext& polling) : polling_(polling) {}

  List<Member, Joined> all;
  List<Member, NeedsRefill> needs_refill;      // They are short of receives until the next post.
  List<Member, AwaitsBuffers> awaits_buffers;  // They are short until more memory is pinned.

  [[nodiscard]] uint32_t count() const { return count_; }
  [[nodiscard]] uint32_t lossy_count() const { return lossy_count_; }
  // The sum of their receive queues' sizes.
  [[nodiscard]] uint64_t wqes() const { return wqes_; }

  void add(Member& member) {
    all.push_back(member);
    ++count_;
    if (member.lossy()) ++lossy_count_;
    wqes_ += member.queue_size;
    polling_.fast_post_sizes = 0;
  }

  void set_qp(Member& member, ibv_qp* qp) {
    by_number_[qp->qp_num] = &member;
    member.qp = qp;
    member.number = qp->qp_num;
  }

  void remove(Member& member) {
    // The device may have given the number to a new member already.
    if (find(member.number) == &member) by_number_.erase(member.number);
    List<Member, Joined>::remove(member);
    List<Member, NeedsRefill>::remove(member);
    List<Member, AwaitsBuffers>::remove(member);
    --count_;
    if (member.lossy()) --lossy_count_;
    wqes_ -= member.queue_size;
  }

  [[nodiscard]] Member* find(uint32_t qp_num) const {
    const auto found = by_number_.find(qp_num);
    return found != by_number_.end() ? found->second : nullptr;
  }

  void mark_for_refill(Member& member) {
    needs_refill.push_back(member);
    polling_.fast_post_sizes = 0;
  }

  // Each member's next message takes the slow path, which decides anew.
  void close_fast_paths() {
    for (Member& member : all) member.fast_path_above = Member::kNoFastPath;
  }

 private:
  PollContext& polling_;
  uint32_t count_ = 0;
  uint32_t lossy_count_ = 0;
  uint64_t wqes_ = 0;
  std::unordered_map<uint32_t, Member*> by_number_;
};

}  // namespace verbshim
