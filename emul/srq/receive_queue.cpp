// The verbs that the program calls on a receive queue.
#include "emul/srq/receive_queue.h"

#include <algorithm>
#include <cinttypes>

#include "emul/log.h"

namespace verbshim {
namespace {

constexpr uint32_t kMostEntries = 1 << 20;
// Staged buffers are this many times the largest entry, so that entries can grow on live members.
constexpr uint64_t kHeadroom = 2;
constexpr uint64_t kLargestMessage = uint64_t{1} << 31;
constexpr uint64_t kCacheLine = 64;

bool always_full_depth(const Host& host) {
  return host.device.is_iwarp() || host.options.srq_depth == SrqDepth::full;
}

// Optional staging must leave the program room for its own registrations.
uint64_t budget_of(const Options& options) {
  return std::min<uint64_t>(options.srq_budget.value_or(28 << 20), lockable_bytes() / 4);
}

}  // namespace

ReceiveQueue::ReceiveQueue(Host& host, ibv_pd* pd, uint32_t max_wr, uint32_t max_sge,
                           ibv_srq* shown)
    : Engine(host),
      entries_(max_wr, max_sge),
      pd_(pd),
      pd_handle_(pd->handle),
      shown_(shown),
      full_depth_(always_full_depth(host)),
      budget_(budget_of(host.options)),
      loan_sge_(std::clamp<uint32_t>(host.device.limits().max_sge, 1, max_sge)),
      post_recv_(host.device.ops.post_recv) {
  // A queue pair's own queue gets its messages from the pool, unless a plain datagram comes.
  dormant_ = shown == nullptr;
}

ReceiveQueue::~ReceiveQueue() { stop(); }

uint32_t ReceiveQueue::most_entries(const Host& host) {
  const ibv_device_attr& limits = host.device.limits();
  if (!always_full_depth(host)) return kMostEntries;
  return std::min<uint32_t>({kMostEntries, static_cast<uint32_t>(limits.max_qp_wr),
                             static_cast<uint32_t>(limits.max_cqe) - 1});
}

[[gnu::noinline]] int ReceiveQueue::post_contended(ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  gate_.lock.lock();
  return finish_post(wr, bad_wr);
}

// Called with the gate locked, and unlocks it.
[[gnu::noinline]] int ReceiveQueue::finish_post(ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  std::unique_lock guard(gate_.lock, std::adopt_lock);
  for (; wr != nullptr && is_usual(*wr, gate_); wr = wr->next) entries_.add_single(*wr);
  const int error = post_locked(wr, bad_wr);
  if (hungry_.empty() && !host_.regions.any_unreachable()) gate_.usual_sizes = usual_sizes_;
  if (waiter_ == nullptr) [[likely]] {
    return error;
  }
  // The pool's lock comes before this one.
  Gate& waiter = *std::exchange(waiter_, nullptr);
  guard.unlock();
  const Guard pool_guard(waiter.lock);
  if (waiter.engine != nullptr) waiter.engine->receives_posted();
  return error;
}

inline int ReceiveQueue::post_locked(ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  for (; wr != nullptr; wr = wr->next) {
    if (has_usual_size(usual_sizes_) && static_cast<uint32_t>(wr->num_sge) <= entries_.max_sge() &&
        entries_.prepare(*wr).length < usual_length_ && !host_.regions.any_unreachable())
        [[likely]] {
      entries_.commit();
    } else if (const int error = admit_unusual(*wr)) {
      *bad_wr = wr;
      restock_hungry();
      return error;
    }
  }
  if (!hungry_.empty()) restock_hungry();
  return 0;
}

int ReceiveQueue::admit_unusual(const ibv_recv_wr& wr) try {
  // Hardware would have freed the entries of messages that have arrived, and would have dropped
  // the datagrams that came while there was none.
  if (entries_.full() || may_owe_drops_ || (entries_.empty() && lossy_count_ != 0)) progress();
  if (entries_.full()) return ENOMEM;
  if (static_cast<uint32_t>(wr.num_sge) > entries_.max_sge()) return EINVAL;

  const Receive& entry = entries_.prepare(wr);
  const bool out_of_reach =
      shown_ != nullptr && host_.regions.unreachable(entry.sges(), entry.sge_count);
  if (out_of_reach) {
    check_lending(member_count_);
    out_of_reach_ = true;
  } else if (entry.length >= usual_length_) {
    size_buffers_for(entry.length);
  }
  if (!lending_ && lendable(entry)) {
    lending_ = true;
    for (Member& member : members_) plan(member);
  }

  const uint32_t depth = entries_.size() + entries_.loaned() + 1;
  const bool deeper = depth > high_water_;
  if (deeper) check_full_budget(member_count_, depth, buffer_size_);
  entries_.commit();
  if (deeper) set_high_water(depth);
  if (!waiting_.empty()) {
    serve_waiting();
    return 0;
  }
  try {
    for (Member& member : hungry_) restock(member);
  } catch (const std::exception&) {
    if (entries_.empty()) return 0;  // The entry is on loan by now.
    entries_.pop_back();
    if (deeper) set_high_water(depth - 1);
    throw;
  }
  return 0;
} catch (const std::exception& error) {
  return errno_of(error);
}

void ReceiveQueue::set_high_water(uint32_t depth) {
  const bool matters = std::min(depth, high_water_) < deepest_;
  high_water_ = depth;
  update_triggers();
  if (!matters) return;
  for (Member& member : members_) plan(member);
}

void ReceiveQueue::update_triggers() {
  const uint32_t most = std::min(high_water_, entries_.capacity());
  const uint32_t in_ring = most - std::min(most, entries_.loaned());
  usual_sizes_ = in_ring != 0 && !may_owe_drops_ ? in_ring - 1 : 0;
  gate_.usual_sizes = 0;
}

void ReceiveQueue::size_buffers_for(uint32_t length) {
  const uint64_t needed = std::max(kHeadroom * length, host_.options.srq_min_buffer);
  uint64_t size = buffer_size_;
  if (needed > size || size == 0) {
    // Steps of at least a half keep slowly growing entries from making a registration each.
    size = std::max({needed, size + size / 2, kCacheLine});
    size = std::min((size + kCacheLine - 1) / kCacheLine * kCacheLine, kLargestMessage);
    check_full_budget(member_count_, std::max(high_water_, 1U), size);
    for (Staging& staging : stagings_) {
      if (!staging.datagrams) staging.grow_buffers(static_cast<uint32_t>(size));
    }
    buffer_size_ = static_cast<uint32_t>(size);
    for (Member& member : members_) plan(member);
  }
  usual_length_ = static_cast<uint32_t>(size / kHeadroom + 1);
  if (host_.options.srq_lend == Emulation::always && !lending_ &&
      length < host_.options.srq_lend_min) {
    usual_length_ = std::min<uint64_t>(usual_length_, host_.options.srq_lend_min);
  }
}

void ReceiveQueue::check_full_budget(uint64_t members, uint64_t depth, uint64_t size) const {
  if (!full_depth_ || shown_ == nullptr ||
      members * depth <= host_.options.srq_full_budget / std::max<uint64_t>(size, 1)) {
    return;
  }
  log(LogLevel::error,
      "%s: %" PRIu64 " queue pairs, each with %" PRIu64 " staged buffers of %" PRIu64
      " bytes, exceed srq_full_budget (%" PRIu64 " bytes); raise it, or make the SRQ shallower",
      host_.device.name(), members, depth, size, host_.options.srq_full_budget);
  fail(ENOMEM);
}

void ReceiveQueue::check_lending(uint32_t members) const {
  const Emulation lend = host_.options.srq_lend;
  if (lend == Emulation::always || (lend == Emulation::automatic && members <= 1)) return;
  log(LogLevel::error,
      "%s: the CPU cannot write this SRQ's buffers, so they must be lent to its queue pairs, where "
      "an idle one can keep them from the others; set srq_lend = always to allow that",
      host_.device.name());
  fail(EINVAL);
}

void ReceiveQueue::check_limit() {
  if (entries_.size() + entries_.loaned() >= limit_) return;
  limit_ = 0;
  host_.events->raise(IBV_EVENT_SRQ_LIMIT_REACHED, shown_);
}

void ReceiveQueue::modify(const ibv_srq_attr& attr, int mask) {
  const Guard guard(gate_.lock);
  progress();
  if ((mask & ~(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT)) != 0) fail(EINVAL);
  if ((mask & IBV_SRQ_LIMIT) != 0 && attr.srq_limit > entries_.capacity()) fail(EINVAL);
  if ((mask & IBV_SRQ_MAX_WR) != 0) {
    if (attr.max_wr == 0 || attr.max_wr > most_entries(host_) || attr.max_wr < limit_ ||
        attr.max_wr < entries_.size() + entries_.loaned()) {
      fail(EINVAL);
    }
    for (const Member& member : members_) {
      if (!needs_full_depth(member) || attr.max_wr <= member.ring) continue;
      log(LogLevel::error, "%s: at full depth an SRQ cannot outgrow its queue pairs' %u entries",
          host_.device.name(), member.ring);
      fail(EINVAL);
    }
    entries_.resize(attr.max_wr);
    update_triggers();
  }
  if ((mask & IBV_SRQ_LIMIT) == 0) return;
  limit_ = attr.srq_limit;
  unsettle_members();
}

ibv_srq_attr ReceiveQueue::query() {
  const Guard guard(gate_.lock);
  progress();
  return {.max_wr = entries_.capacity(), .max_sge = entries_.max_sge(), .srq_limit = limit_};
}

void ReceiveQueue::flush(CompletionQueue* cq, uint32_t qp_num) {
  const Guard guard(gate_.lock);
  for (; !entries_.empty(); entries_.pop_front()) {
    if (cq != nullptr) {
      cq->push(failed_completion(entries_.front().wr_id, IBV_WC_WR_FLUSH_ERR, qp_num),
               Solicited::yes);
    }
  }
}

}  // namespace verbshim
