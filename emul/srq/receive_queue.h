#pragma once

#include <list>
#include <unordered_map>

#include "emul/engine.h"
#include "emul/srq/member.h"
#include "emul/srq/receive_ring.h"

namespace verbshim {

inline constexpr uint32_t kGrhBytes = 40;

// The receive engine: the program's posted receives, and the members that draw on them. It is an
// SRQ, an XRC SRQ or an RD queue pair's own queue. The gate's lock guards everything, and each
// public call takes it.
class ReceiveQueue final : public Engine {
 public:
  class Run;

  // `shown` is the element of the limit event; null for a queue pair's own queue.
  ReceiveQueue(Host& host, ibv_pd* pd, uint32_t max_wr, uint32_t max_sge, ibv_srq* shown);
  ~ReceiveQueue();

  static uint32_t most_entries(const Host& host);

  // For the program (receive_queue.cpp).

  [[gnu::always_inline]] inline int post(ibv_recv_wr* wr, ibv_recv_wr** bad_wr);
  void modify(const ibv_srq_attr& attr, int mask);
  ibv_srq_attr query();
  // Completes every entry as flushed, or drops them all if `cq` is null.
  void flush(CompletionQueue* cq, uint32_t qp_num);
  [[nodiscard]] ibv_pd* pd() const { return pd_; }

  // For queue pairs (members.cpp). The real queue pair is made between join() and bind(), and is
  // reset or destroyed between pause() and reclaim().

  // Fills in how the real queue pair must receive.
  void join(Member& member, ibv_qp_init_attr_ex& attr);
  void bind(Member& member, ibv_qp* qp);
  void open(Member& member, uint32_t ceiling = UINT32_MAX);
  Member::State pause(Member& member);
  void resume(Member& member, Member::State state);
  void reclaim(Member& member);
  void leave(Member& member);
  // The queue pair is in the error state, though no receive may be there to be flushed.
  void note_error(Member& member);
  // The program has read an event that says the same, perhaps late.
  void note_fatal(Member& member);

  // For the pool, which holds its own lock (delivery.cpp). After `empty` it hears of the next post.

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
  void absorb(int count, Harvest& harvest) override;
  int finish_poll(CompletionQueue& cq, int work, int count, ibv_wc* wc) override;
  void note_failure(uint32_t qp_num) override;
  Time housekeep(Time now) override;
  [[nodiscard]] bool solicited_is_hidden() const override { return true; }
  void spend_arming(Lane& lane) override;

  // receive_queue.cpp
  // One compare rules out an empty queue, a full one, one deeper than ever before, and anything
  // that waits for a post.
  [[nodiscard]] bool has_usual_size(uint32_t usual_sizes) const {
    return entries_.size() - 1 < usual_sizes;
  }
  [[nodiscard]] bool is_usual(const ibv_recv_wr& wr, const Gate& gate) const {
    return has_usual_size(gate.usual_sizes) && wr.num_sge == 1 &&
           wr.sg_list->length < usual_length_;
  }
  int post_contended(ibv_recv_wr* wr, ibv_recv_wr** bad_wr);
  int finish_post(ibv_recv_wr* wr, ibv_recv_wr** bad_wr);
  int post_locked(ibv_recv_wr* wr, ibv_recv_wr** bad_wr);
  int admit_unusual(const ibv_recv_wr& wr);
  void size_buffers_for(uint32_t length);
  void check_full_budget(uint64_t members, uint64_t depth, uint64_t size) const;
  void check_lending(uint32_t members) const;
  void set_high_water(uint32_t depth);
  void update_triggers();
  void consume() {
    entries_.pop_front();
    if (entries_.size() < limit_) [[unlikely]] {
      check_limit();
    }
  }
  void check_limit();

  // delivery.cpp
  [[nodiscard]] bool is_usual(const ibv_wc& wc) const;
  void copy_usual(const ibv_wc& staged, ibv_wc& out);
  void not_posted_again(Slot& slot) noexcept;
  bool move_window();
  void drain_lanes(int count, Harvest& harvest);
  void drain();
  void absorb_one(ibv_wc& wc, Harvest& harvest);
  void settle_loan(Slot& slot, ibv_wc wc, Harvest& harvest);
  void await_post(Engine& caller);
  Outcome wait_for_entry(Engine& caller);
  void absorb_unusual(Slot& slot, const ibv_wc& wc, Harvest& harvest);
  void absorb_error(Slot& slot, const ibv_wc& wc, Harvest& harvest);
  void complete(Slot& slot, ibv_wc wc, Solicited solicited, Harvest& harvest);
  void serve_waiting();
  void measure_bursts(int count);
  Outcome refuse(const Arrival& arrival, ibv_wc_status status, Harvest& harvest);

  // stocking.cpp
  void note_hunger(Member& member) {
    hungry_.push_back(member);
    gate_.usual_sizes = 0;
  }
  void recycle(Slot& slot);
  void restock(Member& member);
  void restock_quietly(Member& member);
  void restock_hungry();
  bool stage_one(Member& member);
  [[nodiscard]] bool deserves_more(const Member& member) const;
  void note_refusal(Member& member);
  [[nodiscard]] bool lendable(const Receive& receive) const;
  [[nodiscard]] bool may_lend_to(const Member& member) const;
  bool lend_one(Member& member);
  void hold(Member& member, Slot& slot);
  bool post_slot(Member& member, Slot& slot);
  void release(Slot& slot);
  void deepen(Member& member);
  void plan(Member& member);
  [[nodiscard]] uint64_t allowance() const;
  [[nodiscard]] uint64_t pinned() const;
  [[nodiscard]] bool comes_soon(const Member& member) const {
    return counters_.messages_received.own() < member.busy_before;
  }
  void await_next_message(Member& member) const {
    member.busy_before = counters_.messages_received.own() + member.busy_within;
  }
  [[nodiscard]] bool needs_full_depth(const Member& member) const {
    return full_depth_ && member.type == IBV_QPT_RC;
  }
  // How many receives a member may hold. A lone one never holds more than there are entries, so its
  // sender meets RNR exactly as on hardware, and each staged buffer fits the entry that it will
  // take.
  [[nodiscard]] uint64_t stock_limit(const Member& member) const {
    return std::min<uint64_t>(member.depth, uint64_t{entries_.size()} << sharing_shift_);
  }

  // members.cpp
  void fail_member(Member& member);
  void suspect(Member& member);
  void examine(Member& member);
  [[nodiscard]] bool seems_alive(const Member& member) const;
  void take_loans_back(Member& member);
  void count_members(int change);
  void unsettle_members();
  void move_to_error(Member& member);

  ReceiveRing entries_;
  ibv_pd* const pd_;
  const uint32_t pd_handle_;
  ibv_srq* const shown_;
  const bool full_depth_;
  const uint64_t budget_;
  const uint32_t loan_sge_;  // The most SGEs in a receive of a real queue pair.
  int (*const post_recv_)(ibv_qp*, ibv_recv_wr*, ibv_recv_wr**);

  ibv_recv_wr* refused_ = nullptr;  // For the vendor to write; nothing reads it.
  uint32_t limit_ = 0;
  uint32_t high_water_ = 0;     // The most entries that the queue has held.
  uint32_t usual_sizes_ = 0;    // With 1 to this many entries, one more changes no depth.
  uint32_t usual_length_ = 0;   // Nor does the length of an entry shorter than this.
  uint32_t buffer_size_ = 0;    // Of staged buffers for connections.
  uint32_t sharing_shift_ = 0;  // 0 with one member; with several, enough to lift any limit.
  uint32_t member_count_ = 0;
  uint32_t lossy_count_ = 0;
  uint32_t supplied_count_ = 0;  // Members that hold a receive.
  uint64_t staged_bytes_ = 0;    // What they hold; a loan counts as nothing.
  // Not zero while no member can have a second buffer: until `staged_bytes_` falls below this.
  uint64_t starved_until_ = 0;
  uint32_t deepest_ = 0;  // No member wants more.
  uint32_t pass_ = 0;
  uint32_t refusals_ = 0;
  bool lending_ = false;
  bool out_of_reach_ = false;  // Entries have been posted that only the device can write.
  bool pin_failed_ = false;
  bool deepened_ = false;  // Hungry members can be served without a new post.
  bool draining_all_ = false;
  bool may_owe_drops_ = false;  // More UC and UD messages can arrive than there are entries.
  Time next_check_ = kNever;
  Gate* waiter_ = nullptr;

  std::list<Staging> stagings_;
  std::list<Slot> loan_slots_;
  List<Slot, Held> free_loan_slots_;
  List<Slot, Waiting> waiting_;  // Messages in order of arrival; only while there is no entry.
  List<Member, Joined> members_;
  List<Member, Hungry> hungry_;
  std::unordered_map<uint32_t, Member*> by_number_;
};

// Calls nothing but at its end, so that it needs no stack frame.
inline int ReceiveQueue::post(ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  Gate& gate = gate_;
  if (!gate.lock.try_lock()) [[unlikely]] {
    return post_contended(wr, bad_wr);
  }
  if (wr == nullptr || wr->next != nullptr || !is_usual(*wr, gate)) [[unlikely]] {
    return finish_post(wr, bad_wr);
  }
  entries_.add_single(*wr);
  return gate.lock.unlock_returning(0);
}

}  // namespace verbshim
