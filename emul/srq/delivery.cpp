// How messages reach the program's receives, from members and from the pool.
#include <algorithm>
#include <thread>

#include "emul/doorbell.h"
#include "emul/log.h"
#include "emul/srq/receive_queue.h"

namespace verbshim {
namespace {

// Soft-RoCE completes a receive before it acknowledges it. Failing the queue pair in between would
// leave the sender with no answer, for ever if its retries are unlimited.
[[gnu::cold]] void let_device_acknowledge() {
  const NoCancel no_cancel;
  std::this_thread::sleep_for(std::chrono::milliseconds(2));
}

Slot* slot_of(const ibv_wc& wc) { return reinterpret_cast<Slot*>(wc.wr_id); }

// Devices differ in how they report a message longer than its buffer.
bool means_too_long(ibv_wc_status status) {
  return status == IBV_WC_LOC_LEN_ERR || status == IBV_WC_LOC_QP_OP_ERR ||
         status == IBV_WC_REM_INV_REQ_ERR;
}

}  // namespace

// Whether a message changes nothing but the ring, and fits the first SGE of the oldest entry.
[[gnu::always_inline]] inline bool ReceiveQueue::is_usual(const ibv_wc& wc) const {
  if (wc.status != IBV_WC_SUCCESS || wc.opcode != IBV_WC_RECV) return false;
  const ibv_sge& sge = entries_.front().sges()[0];
  const Member& member = *slot_of(wc)->member;
  return sge.lkey == gate_.window.key && wc.byte_len <= sge.length &&
         gate_.window.covers(sge.addr, wc.byte_len) && entries_.size() > member.steady_above &&
         !comes_soon(member);
}

// Gives `out` the entry's wr_id. The caller posts the slot again.
[[gnu::always_inline]] inline void ReceiveQueue::copy_usual(const ibv_wc& staged, ibv_wc& out) {
  const Slot& slot = *slot_of(staged);
  const size_t length = staged.byte_len;
  const Receive& entry = entries_.front();
  std::byte* to = gate_.window.at(entry.sges()[0].addr);
  counters_.messages_received.add();
  await_next_message(*slot.member);
  counters_.bytes_copied.add(length);
  entries_.pop_front();
  out = staged;
  out.wr_id = entry.wr_id;
  memcpy(to, slot.data(), length);
}

int ReceiveQueue::finish_poll(CompletionQueue& cq, int work, int count, ibv_wc* wc) {
  Gate& gate = gate_;
  const ibv_wc& staged = gate.batch[0];
  if (work != 1 || count <= 0 || !cq.takes_directly()) [[unlikely]] {
    return cq.harvest_from(gate, work, count, wc);
  }
  Slot* slot = slot_of(staged);
  if (!is_usual(staged) || slot->member->cq != &cq) [[unlikely]] {
    return cq.harvest_from(gate, 1, count, wc);
  }
  copy_usual(staged, *wc);
  if (post_recv_(slot->member->qp, &slot->wr, &refused_) != 0) [[unlikely]] {
    not_posted_again(*slot);
  }
  return gate_.lock.unlock_returning(1);
}

[[gnu::noinline]] void ReceiveQueue::not_posted_again(Slot& slot) noexcept try {
  --slot.member->posted;
  recycle(slot);
} catch (const std::exception&) {
  // Only raising an event can fail here, and the message is the program's already.
}

void ReceiveQueue::absorb(int count, Harvest& harvest) {
  if (count == 1 && gate_.chores == 0) {
    absorb_one(gate_.batch[0], harvest);
  } else {
    drain_lanes(count, harvest);
  }
}

void ReceiveQueue::drain_lanes(int count, Harvest& harvest) {
  ++pass_;
  walk_lanes(count, draining_all_, [&](int batch) {
    measure_bursts(batch);
    for (int i = 0; i < batch; ++i) absorb_one(gate_.batch[i], harvest);
  });
  if (!hungry_.empty() && std::exchange(deepened_, false)) restock_hungry();
}

void ReceiveQueue::drain() {
  draining_all_ = true;
  progress();
  draining_all_ = false;
}

void ReceiveQueue::measure_bursts(int count) {
  for (int i = 0; i < count; ++i) {
    const Slot* slot = slot_of(gate_.batch[i]);
    if (slot == nullptr) continue;
    Member& member = *slot->member;
    if (std::exchange(member.pass, pass_) != pass_) member.burst = 0;
    if (4 * ++member.burst > 3 * member.depth) deepen(member);
  }
}

[[gnu::always_inline]] inline void ReceiveQueue::absorb_one(ibv_wc& wc, Harvest& harvest) {
  Slot* slot = slot_of(wc);
  if (!is_usual(wc)) [[unlikely]] {
    if (slot == nullptr) return;  // From spend_arming().
    if (!move_window() || !is_usual(wc)) return absorb_unusual(*slot, wc, harvest);
  }
  copy_usual(wc, wc);
  slot->member->cq->emit(harvest, wc, Solicited::unknown);
  if (post_recv_(slot->member->qp, &slot->wr, &refused_) != 0) [[unlikely]] {
    not_posted_again(*slot);
  }
}

// Returns whether the oldest entry lies in another region than the last one did.
bool ReceiveQueue::move_window() {
  if (entries_.empty() || entries_.front().sge_count == 0) return false;
  const uint32_t lkey = entries_.front().sges()[0].lkey;
  if (lkey == gate_.window.key) return false;
  gate_.window = host_.regions.window(lkey, pd_handle_);
  return true;
}

void ReceiveQueue::absorb_unusual(Slot& slot, const ibv_wc& wc, Harvest& harvest) {
  Member& member = *slot.member;
  --member.posted;
  member.steady_above = Member::kUnsteady;
  if (wc.status != IBV_WC_SUCCESS) return absorb_error(slot, wc, harvest);
  if (dormant_) attach_deferred();
  if (member.posted == 0) deepen(member);

  if (member.rejecting) {
    // Dropped.
  } else if (slot.loan) {
    settle_loan(slot, wc, harvest);
  } else if (!entries_.empty()) {
    complete(slot, wc, Solicited::unknown, harvest);
  } else {
    counters_.srq_empty.add();
    if (!member.lossy()) {
      // Its sender has been acknowledged, so it waits where hardware would have made it retry.
      slot.arrival = wc;
      waiting_.push_back(slot);
      note_hunger(member);
      return;
    }
  }
  recycle(slot);
}

void ReceiveQueue::settle_loan(Slot& slot, ibv_wc wc, Harvest& harvest) {
  if (!std::exchange(slot.loan_open, false)) return;
  wc.wr_id = slot.loan->receive.wr_id;
  --slot.member->loans;
  entries_.settle();
  update_triggers();
  check_limit();
  counters_.messages_received.add();
  slot.member->cq->emit(harvest, wc, Solicited::unknown);
}

void ReceiveQueue::absorb_error(Slot& slot, const ibv_wc& wc, Harvest& harvest) {
  Member& member = *slot.member;
  if (wc.status == IBV_WC_WR_FLUSH_ERR || member.rejecting) {
    // Hardware flushes nothing from an SRQ.
  } else if (slot.loan) {
    settle_loan(slot, wc, harvest);
  } else {
    const bool too_long = means_too_long(wc.status);
    if (too_long && (entries_.empty() || entries_.front().length > slot.sge.length)) {
      log(LogLevel::error,
          "%s: queue pair %u failed: a message did not fit the %u bytes that were staged before "
          "the SRQ's buffers grew; set srq_min_buffer to the largest buffer that the program posts",
          host_.device.name(), wc.qp_num, slot.sge.length);
    }
    if (!entries_.empty()) {
      const ibv_wc failure = failed_completion(
          entries_.front().wr_id, too_long ? IBV_WC_LOC_LEN_ERR : wc.status, wc.qp_num);
      consume();
      member.cq->emit(harvest, failure, Solicited::yes);
    }
  }
  if (member.type == IBV_QPT_UD && wc.status != IBV_WC_WR_FLUSH_ERR) return recycle(slot);
  fail_member(member);
  release(slot);
}

void ReceiveQueue::complete(Slot& slot, ibv_wc wc, Solicited solicited, Harvest& harvest) {
  Member& member = *slot.member;
  const Receive& entry = entries_.front();
  ibv_wc_status status = IBV_WC_SUCCESS;
  // An RDMA write with immediate takes an entry and leaves its buffer alone.
  if (wc.opcode != IBV_WC_RECV_RDMA_WITH_IMM) {
    const uint32_t skip = member.type == IBV_QPT_UD && (wc.wc_flags & IBV_WC_GRH) == 0
                              ? std::min(kGrhBytes, wc.byte_len)
                              : 0;
    status =
        scatter(host_.regions, pd_handle_, entry, skip, {slot.data() + skip, wc.byte_len - skip});
    if (status == IBV_WC_SUCCESS) counters_.bytes_copied.add(wc.byte_len);
  }
  wc.wr_id = entry.wr_id;
  counters_.messages_received.add();
  consume();
  if (status == IBV_WC_SUCCESS) return member.cq->emit(harvest, wc, solicited);

  // A stranger's long datagram harms only the receive that it took.
  const bool fatal =
      member.shown != nullptr && (member.type != IBV_QPT_UD || status != IBV_WC_LOC_LEN_ERR);
  if (fatal && member.state != Member::State::idle) {
    let_device_acknowledge();
    move_to_error(member);
  }
  member.cq->emit(harvest, failed_completion(wc.wr_id, status, wc.qp_num), Solicited::yes);
  if (!fatal) return;
  member.rejecting = true;
  fail_member(member);
}

void ReceiveQueue::serve_waiting() {
  Harvest nobody;
  while (!waiting_.empty() && !entries_.empty()) {
    Slot& slot = waiting_.pop_front();
    if (!slot.member->rejecting) complete(slot, slot.arrival, Solicited::yes, nobody);
    recycle(slot);
  }
}

void ReceiveQueue::spend_arming(Lane& lane) try {
  // Flushing a receive needs no connection.
  const Device& device = host_.device;
  ibv_qp_cap cap{1, 1, 1, 1, 0};
  const Owned<ibv_qp> qp = device.create_hidden_qp(pd_, lane.cq.get(), lane.cq.get(), cap);
  check(device.move_to_init(qp.get(), 1));
  check(post_empty_receive(device, qp.get(), 0));
  check(device.move_to(qp.get(), IBV_QPS_ERR));
  await_event();
} catch (const std::exception& error) {
  log(LogLevel::info, "%s: the next completion event may be unsolicited: %s", host_.device.name(),
      error.what());
}

ReceiveQueue::Outcome ReceiveQueue::refuse(const Arrival& arrival, ibv_wc_status status,
                                           Harvest& harvest) {
  const ibv_wc failure = failed_completion(entries_.front().wr_id, status, arrival.wc.qp_num);
  consume();
  arrival.cq.emit(harvest, failure, Solicited::yes);
  return status == IBV_WC_LOC_LEN_ERR ? Outcome::too_long : Outcome::bad_memory;
}

void ReceiveQueue::await_post(Engine& caller) {
  waiter_ = &caller.gate();
  gate_.usual_sizes = 0;
}

ReceiveQueue::Outcome ReceiveQueue::wait_for_entry(Engine& caller) {
  counters_.srq_empty.add();
  await_post(caller);
  return Outcome::empty;
}

ReceiveQueue::Outcome ReceiveQueue::deliver(const Arrival& arrival,
                                            std::span<const std::byte> payload, Engine& caller,
                                            Harvest& harvest, uint32_t& left) {
  const Guard guard(gate_.lock);
  if (entries_.empty()) [[unlikely]] {
    return wait_for_entry(caller);
  }
  const Receive& entry = entries_.front();
  const uint32_t offset = arrival.grh != nullptr ? kGrhBytes : 0;
  const auto length = static_cast<uint32_t>(offset + payload.size());
  std::byte* to = entry.sge_count == 1 && length <= entry.length
                      ? host_.regions.locate<true>(entry.sges()[0], length, pd_handle_)
                      : nullptr;
  if (to != nullptr) [[likely]] {
    if (offset != 0) memcpy(to, arrival.grh, kGrhBytes);
    memcpy(to + offset, payload.data(), payload.size());
  } else if (length != 0) {
    if (host_.regions.unreachable(entry.sges(), entry.sge_count)) return Outcome::out_of_reach;
    ibv_wc_status status = scatter_list(host_.regions, pd_handle_, entry, offset, payload);
    if (status == IBV_WC_SUCCESS) {
      status = scatter_list(host_.regions, pd_handle_, entry, 0, {arrival.grh, offset});
    }
    if (status != IBV_WC_SUCCESS) return refuse(arrival, status, harvest);
  }
  arrival.wc.wr_id = entry.wr_id;
  consume();
  left = entries_.size();
  arrival.cq.emit(harvest, arrival.wc, arrival.solicited);
  return Outcome::done;
}

ReceiveQueue::Outcome ReceiveQueue::borrow(const Arrival& arrival, uint32_t length, Engine& caller,
                                           Harvest& harvest, Loan& original, Loan& target) {
  const Guard guard(gate_.lock);
  if (entries_.empty()) return wait_for_entry(caller);
  const Receive& entry = entries_.front();
  const uint32_t header = arrival.grh != nullptr ? kGrhBytes : 0;
  if (uint64_t{header} + length > entry.length) return refuse(arrival, IBV_WC_LOC_LEN_ERR, harvest);

  target.receive = {.wr_id = entry.wr_id, .sge_count = 0, .length = length};
  uint32_t skip = header;
  for (const ibv_sge* sge = entry.sges(); length != 0; ++sge) {
    if (skip >= sge->length) {
      skip -= sge->length;
      continue;
    }
    const ibv_sge part{sge->addr + skip, std::min(sge->length - skip, length), sge->lkey};
    if (!host_.regions.admits(part, part.length, pd_handle_, true)) {
      return refuse(arrival, IBV_WC_LOC_PROT_ERR, harvest);
    }
    target.sges[target.receive.sge_count++] = part;
    length -= part.length;
    skip = 0;
  }
  if (scatter_list(host_.regions, pd_handle_, entry, 0, {arrival.grh, header}) != IBV_WC_SUCCESS &&
      !host_.regions.unreachable(entry.sges(), entry.sge_count)) {
    return refuse(arrival, IBV_WC_LOC_PROT_ERR, harvest);
  }
  entries_.lend(original);
  update_triggers();
  return Outcome::done;
}

uint32_t ReceiveQueue::settle(const Arrival& arrival, Harvest& harvest) {
  const Guard guard(gate_.lock);
  entries_.settle();
  update_triggers();
  check_limit();
  arrival.cq.emit(harvest, arrival.wc, arrival.solicited);
  return entries_.size();
}

void ReceiveQueue::give_back(const Loan& original) {
  const Guard guard(gate_.lock);
  entries_.give_back(original);
  update_triggers();
  serve_waiting();
  restock_hungry();
}

uint32_t ReceiveQueue::available(Engine& caller) {
  const Guard guard(gate_.lock);
  if (entries_.empty()) await_post(caller);
  return entries_.size();
}

}  // namespace verbshim
