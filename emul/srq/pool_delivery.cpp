// How the pool's messages reach the program's entries.

#include "emul/srq/receive_queue.h"

namespace verbshim {

ReceiveQueue::Outcome ReceiveQueue::refuse(const Arrival& arrival, ibv_wc_status status,
                                           PollOutput& output) {
  const ibv_wc failure = failed_completion(entries().front().wr_id, status, arrival.wc.qp_num);
  entries().consume();
  arrival.cq.emit(output, failure, Solicited::yes);
  return status == IBV_WC_LOC_LEN_ERR ? Outcome::too_long : Outcome::bad_memory;
}

void ReceiveQueue::await_post(Engine& caller) {
  waiter_ = &caller.polling();
  polling().fast_post_sizes = 0;
}

ReceiveQueue::Outcome ReceiveQueue::wait_for_entry(Engine& caller) {
  receiver_.counters().srq_empty.add();
  await_post(caller);
  return Outcome::empty;
}

ReceiveQueue::Outcome ReceiveQueue::deliver(const Arrival& arrival,
                                            std::span<const std::byte> payload, Engine& caller,
                                            PollOutput& output, uint32_t& left) {
  const Guard guard(polling().lock);
  if (entries().empty()) [[unlikely]] {
    return wait_for_entry(caller);
  }
  const Receive& entry = entries().front();
  const uint32_t offset = arrival.grh != nullptr ? kGrhBytes : 0;
  if (offset + payload.size() != 0) {
    if (ctx().regions.unreachable(entry.sges(), entry.sge_count)) return Outcome::out_of_reach;
    ibv_wc_status status = scatter(ctx().regions, receiver_.pd_handle(), entry, offset, payload);
    if (status == IBV_WC_SUCCESS) {
      status = scatter(ctx().regions, receiver_.pd_handle(), entry, 0, {arrival.grh, offset});
    }
    if (status != IBV_WC_SUCCESS) return refuse(arrival, status, output);
  }
  arrival.wc.wr_id = entry.wr_id;
  entries().consume();
  left = entries().size();
  arrival.cq.emit(output, arrival.wc, arrival.solicited);
  return Outcome::done;
}

ReceiveQueue::Outcome ReceiveQueue::borrow(const Arrival& arrival, uint32_t length, Engine& caller,
                                           PollOutput& output, Loan& original, Loan& target) {
  const Guard guard(polling().lock);
  if (entries().empty()) return wait_for_entry(caller);
  const Receive& entry = entries().front();
  const uint32_t header = arrival.grh != nullptr ? kGrhBytes : 0;
  if (uint64_t{header} + length > entry.length) return refuse(arrival, IBV_WC_LOC_LEN_ERR, output);

  target.receive = {.wr_id = entry.wr_id, .sge_count = 0, .length = length};
  uint32_t skip = header;
  for (const ibv_sge* sge = entry.sges(); length != 0; ++sge) {
    if (skip >= sge->length) {
      skip -= sge->length;
      continue;
    }
    const ibv_sge part{sge->addr + skip, std::min(sge->length - skip, length), sge->lkey};
    if (!ctx().regions.admits(part, part.length, receiver_.pd_handle(), true)) {
      return refuse(arrival, IBV_WC_LOC_PROT_ERR, output);
    }
    target.sges[target.receive.sge_count++] = part;
    length -= part.length;
    skip = 0;
  }
  if (scatter(ctx().regions, receiver_.pd_handle(), entry, 0, {arrival.grh, header}) !=
          IBV_WC_SUCCESS &&
      !ctx().regions.unreachable(entry.sges(), entry.sge_count)) {
    return refuse(arrival, IBV_WC_LOC_PROT_ERR, output);
  }
  entries().lend(original);
  polling().fast_post_sizes = 0;
  return Outcome::done;
}

uint32_t ReceiveQueue::settle(const Arrival& arrival, PollOutput& output) {
  const Guard guard(polling().lock);
  entries().settle();
  arrival.cq.emit(output, arrival.wc, arrival.solicited);
  return entries().size();
}

void ReceiveQueue::give_back(const Loan& original) {
  const Guard guard(polling().lock);
  entries().give_back(original);
  receiver_.use_new_entries();
}

uint32_t ReceiveQueue::available(Engine& caller) {
  const Guard guard(polling().lock);
  if (entries().empty()) await_post(caller);
  return entries().size();
}

}  // namespace verbshim
