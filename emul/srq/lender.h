#pragma once

#include "emul/srq/member_table.h"

namespace verbshim {

// Decides which of the program's entries are posted on a member's own receive queue, and keeps
// them while they are. The ReceiveQueue's lock guards it.
class Lender {
 public:
  Lender(const DeviceContext& ctx, ibv_pd* pd, RecvWqeQueue& entries, const MemberTable& members);

  // The most SGEs in an entry that is lent.
  [[nodiscard]] uint32_t max_sge() const { return max_sge_; }
  [[nodiscard]] bool is_active() const { return active_; }
  [[nodiscard]] bool lends_all() const { return lends_all_; }
  // An entry of this length starts lending. UINT64_MAX if none does.
  [[nodiscard]] uint64_t starting_length() const { return active_ ? UINT64_MAX : min_length_; }

  // `all` is for an SRQ with entries that no staged buffer can serve. A staged buffer cannot choose
  // its entry, so the others must be lent too.
  void start(bool all);

  [[nodiscard]] bool is_lendable(const Receive& entry) const;
  [[nodiscard]] bool may_lend_to(const Member& member) const;
  // Whether only a loan can serve the member's next message.
  [[nodiscard]] bool bars_staging(const Member& member) const;

  // Takes the oldest entry. Returns null if there is no memory to record it.
  Slot* lend(Member& member) noexcept;
  // Each of these ends a loan. settle() returns false if it had ended already.
  bool settle(Slot& slot);
  void take_back(Slot& slot);
  void take_all_back(Member& member);
  // The device has no more use for the slot.
  void release(Slot& slot);

 private:
  const Regions& regions_;
  RecvWqeQueue& entries_;
  const MemberTable& members_;
  const uint32_t pd_handle_;
  const uint32_t max_sge_;
  const uint64_t min_length_;
  bool active_ = false;
  bool lends_all_ = false;
  std::list<Slot> slots_;
  List<Slot, Held> free_;
};

}  // namespace verbshim
