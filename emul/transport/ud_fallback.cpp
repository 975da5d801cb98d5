#include "emul/transport/ud_fallback.h"

namespace verbshim {

UdFallback::UdFallback(const Device& device, Counters& counters, TxScheduler& scheduler)
    : device_(device), counters_(counters), scheduler_(scheduler) {
  while (free_.size() < kMaxSends) free_.push_back(free_.size());
}

bool UdFallback::adopt(TxFlow& flow) try {
  if (!flow.plain_ah) flow.plain_ah = device_.create_ah(flow.sender.pd, flow.path().attr);
  List<TxFlow, Queued>::remove(flow);
  flow.enter(TxFlow::State::plain);
  scheduler_.has_unconnected_flows = true;
  flow.deadline = kNever;
  flow.absent_ports = flow.silences = flow.silences_on_path = 0;
  ready.push_back(flow);
  return true;
} catch (const std::exception&) {
  return false;
}

void UdFallback::send() {
  while (!ready.empty() && !free_.empty()) {
    TxFlow& flow = ready.pop_front();
    if (flow.unsent.empty()) continue;
    if (flow.sender.ud.room == 0 || flow.sender.ud.paused) {
      flow.sender.ud.blocked.push_back(flow);
      continue;
    }
    SendWqe& wqe = flow.unsent.pop_front();
    if (!flow.unsent.empty()) ready.push_back(flow);
    if (const ibv_wc_status error = post(flow, wqe)) scheduler_.complete(flow.order, wqe, error);
  }
}

ibv_wc_status UdFallback::post(TxFlow& flow, SendWqe& wqe) {
  TxEndpoint& sender = flow.sender;
  if ((wqe.traits & SendWqe::kRdma) != 0) return IBV_WC_REM_INV_REQ_ERR;
  if (wqe.record.length > sender.ud.mtu) return IBV_WC_LOC_LEN_ERR;
  if (wqe.status != IBV_WC_SUCCESS) return wqe.status;
  if (const ibv_wc_status error = sender.queue.prepare_for_device(wqe)) return error;
  ibv_send_wr wr = wqe.to_wr(wqe.opcode);
  wr.wr_id = make_wr_id(free_.back(), WorkKind::plain_send);
  if ((wqe.record.flags & wire::Message::kSolicited) != 0) wr.send_flags |= IBV_SEND_SOLICITED;
  wr.imm_data = wqe.record.immediate;
  wr.wr.ud = {flow.plain_ah.get(), flow.key.number, wqe.record.qkey};
  ibv_send_wr* bad = nullptr;
  if (device_.ops.post_send(sender.ud.qp, &wr, &bad) != 0) return IBV_WC_LOC_QP_OP_ERR;
  sends_[free_.back()] = {&flow, &sender};
  free_.pop_back();
  --sender.ud.room;
  flow.on_device.push_back(wqe);
  counters_.messages_sent.add();
  return IBV_WC_SUCCESS;
}

UdFallback::Send UdFallback::release(uint32_t index) {
  free_.push_back(index);
  ++sends_[index].sender->ud.room;
  return std::exchange(sends_[index], {});
}

void UdFallback::on_completion(const ibv_wc& wc) {
  if (sends_[index_of(wc)].sender == nullptr) return;
  const auto [flow, sender] = release(index_of(wc));
  unblock(*sender);
  if (flow != nullptr && !flow->on_device.empty()) {
    flow->linger_until = kNever;
    scheduler_.complete(flow->order, flow->on_device.pop_front(), wc.status);
  }
}

void UdFallback::unblock(TxEndpoint& sender) { ready.splice(ready.end(), sender.ud.blocked); }

void UdFallback::abandon(const TxEndpoint& sender) {
  for (Send& send : sends_) {
    if (send.sender == &sender) send.flow = nullptr;
  }
}

void UdFallback::forget(const TxEndpoint& sender) {
  for (uint32_t index = 0; index < kMaxSends; ++index) {
    if (sends_[index].sender == &sender) release(index);
  }
}

}  // namespace verbshim
