// The life of a member, from joining to leaving.
#include <algorithm>

#include "emul/srq/receive_queue.h"

namespace verbshim {
namespace {

constexpr uint32_t kFirstDepth = 16;
// Real receive queues cost device memory too, so they shrink once the SRQ has many members.
constexpr uint32_t kDeepRing = 256;
constexpr uint32_t kShallowRing = 128;
constexpr uint32_t kMembersWithDeepRings = 256;
constexpr uint32_t kLossyRing = 4096;
// Room for any datagram, since some devices drop a longer one without a word.
constexpr uint32_t kDatagramBytes = 4096 + 64;
constexpr uint32_t kSmallestLane = 4096;
constexpr uint32_t kLargestLane = 32767;
constexpr uint32_t kLaneEntriesPerReceive = 64;
constexpr uint32_t kLiftsAnyLimit = 24;
constexpr uint8_t kChecks = 8;
constexpr std::chrono::milliseconds kCheckInterval{40};

}  // namespace

void ReceiveQueue::count_members(int change) {
  member_count_ += change;
  sharing_shift_ = member_count_ > 1 ? kLiftsAnyLimit : 0;
  may_owe_drops_ = member_count_ > 1 && lossy_count_ != 0;
  update_triggers();
  if (member_count_ == 1) unsettle_members();
}

void ReceiveQueue::unsettle_members() {
  for (Member& member : members_) member.steady_above = Member::kUnsteady;
}

void ReceiveQueue::join(Member& member, ibv_qp_init_attr_ex& attr) {
  start();
  const Guard guard(gate_.lock);
  const ibv_device_attr& limits = host_.device.limits();
  member.type = attr.qp_type;
  if (out_of_reach_) check_lending(member_count_ + 1);
  check_full_budget(member_count_ + 1, high_water_, buffer_size_);

  const uint32_t capacity = std::max(entries_.capacity(), 1U);
  const auto most_cqe = static_cast<uint32_t>(limits.max_cqe);
  if (needs_full_depth(member)) {
    member.ring = capacity;
  } else if (member.lossy()) {
    // An SRQ may yet be resized.
    member.ring = std::clamp(capacity, shown_ != nullptr ? kDeepRing : 1, kLossyRing);
  } else {
    member.ring = member_count_ < kMembersWithDeepRings ? kDeepRing : kShallowRing;
  }
  member.ring = std::min({member.ring, static_cast<uint32_t>(limits.max_qp_wr), most_cqe - 1});
  member.reserved = needs_full_depth(member) || shown_ == nullptr ? member.ring : 1;

  const auto roomy = [&](const Lane& lane) {
    return lane.room >= static_cast<int>(member.reserved);
  };
  member.lane = std::ranges::find_if(lanes_, roomy) - lanes_.begin();
  if (member.lane == lanes_.size()) {
    const uint32_t usual = shown_ == nullptr ? 0
                                             : std::clamp(capacity * kLaneEntriesPerReceive,
                                                          kSmallestLane, kLargestLane);
    add_lane(static_cast<int>(std::min(std::max(usual, member.reserved + 1), most_cqe)));
    --lanes_.back().room;  // For spend_arming().
    gate_.chores = lanes_.size() > 1 ? Gate::kChores : 0;
  }
  if (member_count_ == 0) inherit_arming();

  const bool datagrams = member.type == IBV_QPT_UD;
  auto staging = std::ranges::find_if(stagings_, [&](const Staging& other) {
    return other.pd == attr.pd && other.datagrams == datagrams;
  });
  if (staging == stagings_.end()) {
    std::list<Staging> fresh;
    fresh.emplace_back(host_.device, attr.pd, datagrams, counters_.pinned_bytes)
        .grow_buffers(datagrams ? kDatagramBytes : buffer_size_);
    staging = fresh.begin();
    stagings_.splice(stagings_.end(), fresh);
  }

  member.staging = &*staging;
  ++staging->members;
  lanes_[member.lane].room -= static_cast<int>(member.reserved);
  members_.push_back(member);
  if (member.lossy()) ++lossy_count_;
  count_members(1);

  attr.srq = nullptr;
  attr.recv_cq = lanes_[member.lane].cq.get();
  attr.cap.max_recv_wr = member.ring;
  attr.cap.max_recv_sge = loan_sge_;
}

void ReceiveQueue::bind(Member& member, ibv_qp* qp) {
  const Guard guard(gate_.lock);
  by_number_[qp->qp_num] = &member;
  member.qp = qp;
  member.number = qp->qp_num;
}

void ReceiveQueue::open(Member& member, uint32_t ceiling) {
  const Guard guard(gate_.lock);
  if (member.state == Member::State::failed) return;
  const bool deep = needs_full_depth(member) || member.lossy();
  member.state = Member::State::receiving;
  member.wanted = std::min({member.ring, ceiling, deep ? member.ring : kFirstDepth});
  plan(member);
  restock(member);
}

Member::State ReceiveQueue::pause(Member& member) {
  const Guard guard(gate_.lock);
  drain();
  const Member::State state = std::exchange(member.state, Member::State::idle);
  plan(member);
  return state;
}

void ReceiveQueue::resume(Member& member, Member::State state) {
  const Guard guard(gate_.lock);
  member.state = state;
  plan(member);
  restock_quietly(member);
}

void ReceiveQueue::reclaim(Member& member) {
  const Guard guard(gate_.lock);
  drain();
  take_loans_back(member);
  while (!member.slots.empty()) release(member.slots.front());
  member.posted = 0;
  member.rejecting = false;
  member.busy = false;
  member.reused = true;
  List<Member, Hungry>::remove(member);
  serve_waiting();
  restock_hungry();
}

void ReceiveQueue::leave(Member& member) {
  const Guard guard(gate_.lock);
  // The device may have given the number to a new member already.
  const auto numbered = by_number_.find(member.number);
  if (numbered != by_number_.end() && numbered->second == &member) by_number_.erase(numbered);
  List<Member, Joined>::remove(member);
  List<Member, Hungry>::remove(member);
  if (member.lossy()) --lossy_count_;
  count_members(-1);
  lanes_[member.lane].room += static_cast<int>(member.reserved);
  if (--member.staging->members == 0) {
    stagings_.remove_if([&](const Staging& staging) { return &staging == member.staging; });
  }
  pin_failed_ = false;
}

void ReceiveQueue::take_loans_back(Member& member) {
  // The youngest goes back first, so that the oldest ends up in front.
  List<Slot, Held> seen;
  while (member.loans != 0) {
    Slot& slot = member.slots.back();
    List<Slot, Held>::remove(slot);
    seen.push_back(slot);
    if (!std::exchange(slot.loan_open, false)) continue;
    entries_.give_back(*slot.loan);
    --member.loans;
  }
  while (!seen.empty()) member.slots.push_back(seen.pop_front());
  update_triggers();
}

// The queue pair's `state` field is left alone, as when the device fails it.
void ReceiveQueue::move_to_error(Member& member) {
  ibv_qp_attr attr{};
  attr.qp_state = IBV_QPS_ERR;
  host_.device.ops.modify_qp(member.qp, &attr, IBV_QP_STATE);
}

void ReceiveQueue::fail_member(Member& member) {
  if (member.state == Member::State::receiving) {
    member.state = Member::State::failed;
    plan(member);
    if (member.shown != nullptr) host_.events->raise(IBV_EVENT_QP_LAST_WQE_REACHED, member.shown);
  }
  // After a rejected message the device may still be writing to the loans behind it.
  if (member.loans == 0 || (member.rejecting && member.posted != 0)) return;
  take_loans_back(member);
  serve_waiting();
  deepened_ = true;
  wake_background();
}

void ReceiveQueue::note_error(Member& member) {
  const Guard guard(gate_.lock);
  drain();
  // Otherwise its first flushed receive follows its last good one, and says the same.
  if (member.posted != 0 && member.state == Member::State::receiving) return;
  if (member.state == Member::State::idle) member.state = Member::State::receiving;
  fail_member(member);
}

void ReceiveQueue::note_fatal(Member& member) {
  const Guard guard(gate_.lock);
  suspect(member);
}

void ReceiveQueue::note_failure(uint32_t qp_num) {
  const auto found = by_number_.find(qp_num);
  if (found != by_number_.end()) suspect(*found->second);
}

// The report may date from before a reset, or be a moment ahead of the queue pair's state.
void ReceiveQueue::suspect(Member& member) {
  if (member.state != Member::State::receiving) return;
  member.checks_left = kChecks;
  examine(member);
  if (member.checks_left == 0 || next_check_ != kNever) return;
  next_check_ = Clock::now() + kCheckInterval;
  wake_background();
}

void ReceiveQueue::examine(Member& member) {
  --member.checks_left;
  drain();
  if (member.state == Member::State::receiving) {
    if (seems_alive(member)) return;
    // Soft-RoCE flushes what was posted after a failure only when it is told again.
    member.posted == 0 ? fail_member(member) : move_to_error(member);
  }
  member.checks_left = 0;
}

bool ReceiveQueue::seems_alive(const Member& member) const {
  ibv_qp_attr attr{};
  ibv_qp_init_attr init{};
  if (host_.device.ops.query_qp(member.qp, &attr, IBV_QP_STATE, &init) != 0 ||
      attr.qp_state == IBV_QPS_RESET) {
    // The device does not tell. UC and UD stop only their send queue.
    return member.type != IBV_QPT_RC || member.posted != 0 || member.reused;
  }
  return attr.qp_state != IBV_QPS_ERR;
}

Time ReceiveQueue::housekeep(Time now) {
  if (now < next_check_) return next_check_;
  next_check_ = kNever;
  for (Member& member : members_) {
    if (member.checks_left != 0) examine(member);
    if (member.checks_left != 0) next_check_ = now + kCheckInterval;
  }
  return next_check_;
}

}  // namespace verbshim
