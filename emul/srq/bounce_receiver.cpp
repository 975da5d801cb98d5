// How messages get from members into the program's entries.
#include "emul/srq/bounce_receiver.h"

#include "common/log.h"
#include "emul/srq/write_marks.h"

namespace verbshim {
namespace {

Slot& slot_of(const ibv_wc& wc) { return *reinterpret_cast<Slot*>(wc.wr_id); }

// Devices differ in how they report a message longer than its buffer.
bool means_too_long(ibv_wc_status status) {
  return status == IBV_WC_LOC_LEN_ERR || status == IBV_WC_LOC_QP_OP_ERR ||
         status == IBV_WC_REM_INV_REQ_ERR;
}

// An RDMA write with immediate takes an entry and leaves its buffer alone.
uint32_t bytes_written(const ibv_wc& wc) {
  return wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM ? 0 : wc.byte_len;
}

// A datagram without a GRH leaves the room for one untouched.
uint32_t bytes_skipped(const Member& member, const ibv_wc& wc) {
  return member.type == IBV_QPT_UD && (wc.wc_flags & IBV_WC_GRH) == 0
             ? std::min(kGrhBytes, bytes_written(wc))
             : 0;
}

}  // namespace

BounceReceiver::BounceReceiver(DeviceContext& ctx, ibv_pd* pd, uint32_t max_wr, uint32_t max_sge,
                               ibv_srq* srq)
    : Engine(ctx),
      entries_(max_wr, max_sge, *ctx.events, srq),
      pd_(pd),
      pd_handle_(pd->handle),
      marks_writes_(srq != nullptr && !ctx.capabilities.labels_writes_with_immediate()),
      members_(polling_),
      lender_(ctx, pd, entries_, members_),
      monitor_(ctx, *this),
      refiller_(marks_writes_ ? write_marks::post_recv : ctx.device.ops.post_recv, entries_,
                members_, lender_, monitor_),
      staging_(ctx, polling_, counters_, entries_, members_, lender_, refiller_),
      copier_(ctx, pd, reinterpret_cast<uintptr_t>(&own_slot_)) {
  own_slot_.member = &own_member_;
  if (marks_writes_) poll_cq_ = write_marks::poll_cq;
  // A queue pair's own queue gets its messages from the pool, unless a plain datagram comes.
  dormant_ = srq == nullptr;
}

BounceReceiver::~BounceReceiver() { stop(); }

// Whether a message changes nothing but the entries, and fits the first SGE of the oldest.
[[gnu::always_inline]] inline bool BounceReceiver::is_fast(const ibv_wc& wc) const {
  if (wc.status != IBV_WC_SUCCESS || wc.opcode != IBV_WC_RECV) return false;
  const ibv_sge& sge = entries_.front().sges()[0];
  return sge.lkey == polling_.mr_cache.key && wc.byte_len <= sge.length &&
         polling_.mr_cache.covers(sge.addr, wc.byte_len) &&
         entries_.size() > slot_of(wc).member->fast_path_above;
}

// Gives `out` the entry's wr_id. The caller posts the slot again.
[[gnu::always_inline]] inline void BounceReceiver::copy_fast(const ibv_wc& staged, ibv_wc& out) {
  const Slot& slot = slot_of(staged);
  const size_t length = staged.byte_len;
  const Receive& entry = entries_.front();
  std::byte* to = polling_.mr_cache.at(entry.sges()[0].addr);
  counters_.messages_received.add();
  counters_.bytes_copied.add(length);
  entries_.pop_front();
  out = staged;
  out.wr_id = entry.wr_id;
  memcpy(to, slot.data(), length);
}

int BounceReceiver::finish_poll(CompletionQueue& cq, int work, int count, ibv_wc* wc) {
  PollContext& polling = polling_;
  const ibv_wc& staged = polling.batch[0];
  if (work != 1 || count <= 0 || !cq.takes_directly()) [[unlikely]] {
    return cq.finish_poll(polling, work, count, wc);
  }
  Slot& slot = slot_of(staged);
  if (!is_fast(staged) || slot.member->cq != &cq) [[unlikely]] {
    return cq.finish_poll(polling, 1, count, wc);
  }
  copy_fast(staged, *wc);
  refiller_.repost(slot);
  return polling_.lock.unlock_returning(1);
}

void BounceReceiver::process(int count, PollOutput& output) {
  if (count == 1 && polling_.deferred == 0) {
    process_one(polling_.batch[0], output);
  } else {
    process_all(count, output);
  }
}

void BounceReceiver::process_all(int count, PollOutput& output) {
  DepthPlanner& planner = staging_.planner();
  const bool watches_bursts = planner.any_rationed();
  planner.begin_pass();
  // A poll must not come back empty while a message for its CQ is left behind.
  const ibv_wc* const first = output.next;
  const auto may_stop = [&] {
    return output.cq == nullptr || output.next != first || output.cq->has_queued();
  };
  poll_internal_cqs(count, may_stop, [&](int size) {
    const std::span batch(polling_.batch.data(), size);
    if (watches_bursts) {
      for (const ibv_wc& wc : batch) planner.count_in_pass(*slot_of(wc).member);
    }
    const auto rest = output.next == output.end ? queue_run(batch) : batch;
    for (ibv_wc& wc : rest) process_one(wc, output);
  });
}

// Once the poller's array is full, completions go to the software CQ, many to one hold of its lock,
// and each member's buffers go back in one post. Returns the completions that it leaves.
std::span<ibv_wc> BounceReceiver::queue_run(std::span<ibv_wc> batch) {
  CompletionQueue* const cq = slot_of(batch.front()).member->cq;
  size_t taken = 0;
  Slot* chain = nullptr;
  for (ibv_wc& wc : batch) {
    Slot& slot = slot_of(wc);
    if (chain != nullptr && chain->member != slot.member) {
      refiller_.repost_chain(*std::exchange(chain, nullptr));
    }
    if (!is_fast(wc) || slot.member->cq != cq) break;
    copy_fast(wc, wc);
    if (chain != nullptr) slot.wr.next = &chain->wr;
    chain = &slot;
    ++taken;
  }
  if (chain != nullptr) refiller_.repost_chain(*chain);
  if (taken != 0) cq->push(batch.first(taken), Solicited::unknown);
  return batch.subspan(taken);
}

[[gnu::always_inline]] inline void BounceReceiver::process_one(ibv_wc& wc, PollOutput& output) {
  Slot& slot = slot_of(wc);
  if (!is_fast(wc)) [[unlikely]] {
    if (!update_mr_cache() || !is_fast(wc)) return process_slowly(slot, wc, output);
  }
  copy_fast(wc, wc);
  slot.member->cq->emit(output, wc, Solicited::unknown);
  refiller_.repost(slot);
}

// Returns whether the oldest entry lies in another region than the last one did.
bool BounceReceiver::update_mr_cache() {
  if (entries_.empty() || entries_.front().sge_count == 0) return false;
  const uint32_t lkey = entries_.front().sges()[0].lkey;
  if (lkey == polling_.mr_cache.key) return false;
  polling_.mr_cache = ctx_.regions.cache_entry(lkey, pd_handle_);
  return true;
}

[[gnu::noinline]] void BounceReceiver::process_slowly(Slot& slot, const ibv_wc& wc,
                                                      PollOutput& output) {
  Member& member = *slot.member;
  member.fast_path_above = Member::kNoFastPath;
  if (&slot == &own_slot_) {
    copier_.on_completion(wc);
    serve_waiting(output);
  } else if (!slot.stale) {
    --member.posted;
    // A receive queue completes in order, so nothing from before the reset is left on it.
    if (!member.stale.empty()) refiller_.release_stale(member);
    wc.status == IBV_WC_SUCCESS ? process_message(slot, wc, output)
                                : process_error(slot, wc, output);
  } else if (wc.status == IBV_WC_SUCCESS && member.state == Member::State::receiving &&
             !slot.loan) {
    // The device has ignored the reset.
    Refiller::adopt(slot);
    process_message(slot, wc, output);
  } else {
    refiller_.release(slot);
    refiller_.refill(member);
  }
  request_background_work();
}

void BounceReceiver::process_message(Slot& slot, const ibv_wc& wc, PollOutput& output) {
  Member& member = *slot.member;
  if (dormant_) attach_deferred();
  if (member.may_deepen) {
    staging_.planner().note_message(member, counters_.messages_received.own() + 1);
  }
  if (member.rejecting) return refiller_.recycle(slot);
  if (slot.loan) {
    settle_loan(slot, wc, output);
    return refiller_.recycle(slot);
  }
  if (entries_.is_reserved()) {
    on_contention();
  } else if (!entries_.empty() && !copier_.is_busy()) {
    deliver(slot, wc, Solicited::unknown, output);
    if (copier_.is_busy()) serve_waiting(output);
    return;
  }
  if (entries_.empty()) {
    counters_.srq_empty.add();
    if (member.lossy()) return refiller_.recycle(slot);
  }
  // Its sender has been acknowledged, so it waits where hardware would have made it retry.
  slot.arrival = wc;
  waiting_.push_back(slot);
  polling_.fast_post_sizes = 0;
}

void BounceReceiver::settle_loan(Slot& slot, ibv_wc wc, PollOutput& output) {
  if (!lender_.settle(slot)) return;
  wc.wr_id = slot.loan->receive.wr_id;
  counters_.messages_received.add();
  slot.member->cq->emit(output, wc, Solicited::unknown);
}

void BounceReceiver::report_short_buffer(const Slot& slot, const char* cause) const {
  log(LogLevel::error,
      "%s: queue pair %u failed: a message did not fit the %u bytes that were staged before the "
      "SRQ's buffers grew%s; set srq_min_buffer to the largest buffer that the program posts",
      ctx_.device.name(), slot.member->number, slot.size(), cause);
}

void BounceReceiver::process_error(Slot& slot, const ibv_wc& wc, PollOutput& output) {
  Member& member = *slot.member;
  if (wc.status == IBV_WC_WR_FLUSH_ERR || member.rejecting) {
    // Hardware flushes nothing from an SRQ.
  } else if (slot.loan) {
    settle_loan(slot, wc, output);
  } else {
    const bool too_long = means_too_long(wc.status);
    if (too_long && (entries_.empty() || entries_.front().length > slot.size())) {
      report_short_buffer(slot, "");
    }
    if (!entries_.empty() && !entries_.is_reserved()) {
      const ibv_wc failure = failed_completion(
          entries_.front().wr_id, too_long ? IBV_WC_LOC_LEN_ERR : wc.status, wc.qp_num);
      entries_.consume();
      member.cq->emit(output, failure, Solicited::yes);
    }
  }
  if (member.type == IBV_QPT_UD && wc.status != IBV_WC_WR_FLUSH_ERR) {
    return refiller_.recycle(slot);
  }
  monitor_.fail(member);
  // A loan that is still open comes back with the member's others, which keeps their order.
  if (!slot.loan_open) refiller_.release(slot);
  member.update_claim();
}

// Copies the message into the oldest entry, or has the device start to.
void BounceReceiver::deliver(Slot& slot, ibv_wc wc, Solicited solicited, PollOutput& output) {
  const Receive& entry = entries_.front();
  if (wc.byte_len > entry.length && write_marks::may_be_a_write(slot, wc)) {
    wc.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
  }
  const uint32_t skip = bytes_skipped(*slot.member, wc);
  const uint32_t end = bytes_written(wc);
  const uint32_t own = std::min(end, slot.size());
  ibv_wc_status status = IBV_WC_LOC_LEN_ERR;
  if (end == 0) {
    status = IBV_WC_SUCCESS;
  } else if (end <= entry.length) {
    status = scatter(ctx_.regions, pd_handle_, entry, skip, {slot.data() + skip, own - skip});
    if (status == IBV_WC_SUCCESS && own != end) {
      status = scatter(ctx_.regions, pd_handle_, entry, own, {slot.data(1), end - own});
    }
  }
  if (status == IBV_WC_LOC_PROT_ERR && ctx_.options.srq_lend != Emulation::off &&
      slot.member->pool->pd->handle == pd_handle_ &&
      ctx_.regions.unreachable(entry.sges(), entry.sge_count)) {
    copies_by_loopback_ = true;
    refiller_.forbid_fast_path();
    polling_.fast_post_sizes = 0;
    slot.arrival = wc;
    return copier_.start(entries_, slot, skip, end);
  }
  wc.wr_id = entry.wr_id;
  entries_.consume();
  complete(slot, wc, status, solicited, output);
}

void BounceReceiver::complete(Slot& slot, ibv_wc wc, ibv_wc_status status, Solicited solicited,
                              PollOutput& output) {
  Member& member = *slot.member;
  if (BouncePool::reaches_mark(slot, bytes_written(wc)) && !member.pool->finish_overflow(slot) &&
      status == IBV_WC_SUCCESS) {
    report_short_buffer(slot, ", and came while another one did the same");
    status = IBV_WC_LOC_LEN_ERR;
  }
  counters_.messages_received.add();
  // A stranger's long datagram harms only the receive that it took.
  const bool harmless =
      member.proxy == nullptr || (member.type == IBV_QPT_UD && status == IBV_WC_LOC_LEN_ERR);
  if (status == IBV_WC_SUCCESS) {
    counters_.bytes_copied.add(bytes_written(wc));
    member.cq->emit(output, wc, solicited);
  } else if (harmless) {
    member.cq->emit(output, failed_completion(wc.wr_id, status, wc.qp_num), Solicited::yes);
  } else {
    monitor_.reject(member, failed_completion(wc.wr_id, status, wc.qp_num));
  }
  refiller_.recycle(slot);
}

void BounceReceiver::serve_waiting(PollOutput& output) {
  for (;;) {
    if (copier_.is_busy()) {
      const LoopbackCopier::Copy& copy = copier_.copy();
      if (!copy.result) return;
      Slot& slot = *copy.source;
      slot.arrival.wr_id = copy.target.receive.wr_id;
      const ibv_wc_status status = *copy.result;
      copier_.finish();
      entries_.settle();
      complete(slot, slot.arrival, status, Solicited::yes, output);
    }
    if (waiting_.empty() || entries_.empty() || entries_.is_reserved()) return;
    Slot& slot = waiting_.pop_front();
    if (slot.member->rejecting) {
      refiller_.recycle(slot);
    } else {
      deliver(slot, slot.arrival, Solicited::yes, output);
    }
  }
}

void BounceReceiver::use_new_entries() {
  if (waiting_.empty() && members_.needs_refill.empty() && !copier_.is_busy()) return;
  PollOutput nobody;
  serve_waiting(nobody);
  refiller_.refill_needy();
  request_background_work();
}

void BounceReceiver::request_background_work() {
  if (background_requested_ || !(staging_.has_work() || copier_.awaits_connection())) return;
  background_requested_ = true;
  wake_background();
}

BounceReceiver::FastPosts BounceReceiver::fast_posts() const {
  const bool all_are_slow = !members_.needs_refill.empty() || !waiting_.empty() ||
                            copies_by_loopback_ || ctx_.regions.any_unreachable() ||
                            (members_.lossy_count() != 0 && members_.count() > 1);
  if (all_are_slow) return {};
  const EntryDemand::Peak peak = staging_.unobserved();
  return {.depth = std::min(peak.depth, entries_.capacity()),
          .below_length = std::min(uint64_t{peak.length} + 1, lender_.starting_length())};
}

}  // namespace verbshim
