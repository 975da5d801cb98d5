#pragma once

#include "emul/progress/engine.h"
#include "emul/srq/loopback_copier.h"
#include "emul/srq/staging_controller.h"

namespace verbshim {

// Receives on the members of one receive queue, into staged (bounce) buffers, and copies each
// message into the oldest entry. The poll context's lock guards all of it and of its parts. Work
// that may sleep also holds the control lock, and lets go of the first meanwhile.
class BounceReceiver final : public Engine, private QpErrorMonitor::Listener {
 public:
  // `srq` is the element of the limit event; null for a queue pair's own queue.
  BounceReceiver(DeviceContext& ctx, ibv_pd* pd, uint32_t max_wr, uint32_t max_sge, ibv_srq* srq);
  ~BounceReceiver();

  [[nodiscard]] ibv_pd* pd() const { return pd_; }
  [[nodiscard]] uint32_t pd_handle() const { return pd_handle_; }

  // For the ReceiveQueue, which holds the lock.

  RecvWqeQueue& entries() { return entries_; }
  [[nodiscard]] const RecvWqeQueue& entries() const { return entries_; }
  // Whether a datagram may have come that hardware would have dropped for want of an entry.
  [[nodiscard]] bool may_owe_drops() const {
    return members_.lossy_count() != 0 && (members_.count() > 1 || entries_.empty());
  }
  // Whether only the pool's messages have taken entries so far.
  [[nodiscard]] bool serves_only_the_pool() const { return dormant_ || members_.count() == 0; }
  // While the entries are reserved, this is told of a message that waits for them.
  std::function<void()> on_contention;
  // Whether the entry can be added as things are. Otherwise prepare_for() is due, and may throw.
  [[nodiscard]] bool is_ready_for(const Receive& entry) const;
  void prepare_for(ControlSection& section, const Receive& entry);
  void note_post(const Receive& entry) { staging_.note_post(entry.length); }
  // Follows new entries, and entries that have come back.
  void use_new_entries();
  // Posts that leave no more entries than this, and are shorter, need none of the calls above.
  struct FastPosts {
    uint32_t depth;
    uint64_t below_length;
  };
  [[nodiscard]] FastPosts fast_posts() const;
  // Throws EINVAL if a member could not follow.
  void resize(ControlSection& section, uint32_t capacity);
  void set_limit(uint32_t limit);

  // For queue pairs; each takes the locks. The real queue pair is made between join() and bind(),
  // and is reset or destroyed between pause() and reclaim().

  // Fills in how the real queue pair must receive.
  void join(Member& member, ibv_qp_init_attr_ex& attr);
  void bind(Member& member, ibv_qp* qp);
  void open(Member& member, uint32_t ceiling);
  void set_rnr_behaviour(Member& member, RnrBehaviour rnr);
  Member::State pause(Member& member);
  void resume(Member& member, Member::State state);
  void reclaim(Member& member, bool destroyed);
  void leave(Member& member);
  QpErrorMonitor& monitor() { return monitor_; }  // The caller takes the lock.

 private:
  // The data path, in bounce_receiver.cpp.
  void process(int count, PollOutput& output) override;
  int finish_poll(CompletionQueue& cq, int work, int count, ibv_wc* wc) override;
  [[nodiscard]] bool is_fast(const ibv_wc& wc) const;
  void copy_fast(const ibv_wc& staged, ibv_wc& out);
  bool update_mr_cache();
  void process_all(int count, PollOutput& output);
  std::span<ibv_wc> queue_run(std::span<ibv_wc> batch);
  void process_one(ibv_wc& wc, PollOutput& output);
  void process_slowly(Slot& slot, const ibv_wc& wc, PollOutput& output);
  void process_message(Slot& slot, const ibv_wc& wc, PollOutput& output);
  void process_error(Slot& slot, const ibv_wc& wc, PollOutput& output);
  void settle_loan(Slot& slot, ibv_wc wc, PollOutput& output);
  void deliver(Slot& slot, ibv_wc wc, Solicited solicited, PollOutput& output);
  void complete(Slot& slot, ibv_wc wc, ibv_wc_status status, Solicited solicited,
                PollOutput& output);
  void serve_waiting(PollOutput& output);
  void report_short_buffer(const Slot& slot, const char* cause) const;
  void request_background_work();

  // The control path, in bounce_receiver_control.cpp.
  void note_failure(uint32_t qp_num) override;
  Time housekeep(Time now) override;
  [[nodiscard]] bool solicited_is_hidden() const override { return true; }
  Owned<ibv_qp> spend_arming(ibv_cq* internal) override;
  void drain_completions() override { drain(); }
  void refill(Member& member) override { refiller_.refill(member); }
  void member_failed(Member& member) override;
  void check_scheduled() override { wake_background(); }
  [[nodiscard]] Time background_due() const;
  size_t make_room(ControlSection& section, uint32_t entries);
  [[nodiscard]] bool is_unreachable(const Receive& entry) const;
  void plan_for_unreachable(ControlSection& section, uint32_t members);
  void connect_copier(ControlSection& section);

  RecvWqeQueue entries_;
  ibv_pd* const pd_;
  const uint32_t pd_handle_;
  const bool marks_writes_;
  MemberTable members_;
  Lender lender_;
  QpErrorMonitor monitor_;
  Refiller refiller_;
  StagingController staging_;

  // Completions of the plugin's own queue pairs name this slot, so the fast path needs no test.
  Member own_member_;
  Slot own_slot_;
  LoopbackCopier copier_;
  bool copies_by_loopback_ = false;
  std::optional<uint32_t> longest_unreachable_;  // Of the entries posted so far.

  // Messages in order of arrival; only while there is no entry, or the copier is busy.
  List<Slot, Waiting> waiting_;
  bool background_requested_ = false;
};

}  // namespace verbshim
