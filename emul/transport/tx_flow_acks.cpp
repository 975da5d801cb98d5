// What a sending flow does with the answers that it gets, and with the lack of one.
#include "common/log.h"
#include "emul/transport/tx_flow_table.h"

namespace verbshim {
namespace {

// The count of receives in an ack is out of date, and most programs repost at once.
constexpr uint32_t kMinWindow = 8;
constexpr auto kFirstRetry = 5ms;
constexpr uint8_t kMaxRetryDoublings = 7;

}  // namespace

bool TxFlowTable::acknowledge(TxFlow& flow, uint32_t sequence) {
  flow.deadline = kNever;
  bool progressed = false;
  while (!flow.unacked.empty() && wire::precedes(flow.unacked.front().sequence, sequence)) {
    SendWqe& wqe = flow.unacked.pop_front();
    if (wqe.record.kind == wire::Kind::rts) --flow.rts_in_flight;
    --flow.in_flight;
    wqe.done = true;
    progressed = true;
  }
  if (progressed) [[likely]] {
    scheduler_.completed.push_back(flow.order);
    flow.stalls = 0;
    flow.give_up_at = flow.in_doubt_since = flow.linger_until = kNever;
  }
  return progressed;
}

bool TxFlowTable::on_ack(FrameChannel& channel, const wire::Ack& ack) {
  if (ack.stream >= channel.tx_streams.size()) return false;
  if (channel.tx_streams[ack.stream] == nullptr) return true;
  TxFlow& flow = *channel.tx_streams[ack.stream];
  if (acknowledge(flow, ack.sequence)) channel.carried = true;
  if (ack.status != wire::Status::ok) return !channel.raw && on_stop(flow, ack);
  flow.window = std::max(ack.window, flow.paused ? 1 : kMinWindow);
  flow.paused = flow.resumable = false;
  if (flow.next_channel != nullptr) [[unlikely]] {
    try_to_move(flow);
  }
  if (!flow.unsent.empty()) schedule(flow);
  return true;
}

bool TxFlowTable::on_stop(TxFlow& flow, const wire::Ack& ack) {
  if (flow.channel->rendezvous_tx.pending() != 0) return false;
  cancel_move(flow);
  rewind(flow);
  const auto front_was_sent = [&] {
    return !flow.unsent.empty() && flow.unsent.front().transmitted;
  };
  // The receiver may have had more, on an earlier channel, than has been sent again.
  while (front_was_sent() && wire::precedes(flow.unsent.front().sequence, ack.sequence)) {
    scheduler_.complete(flow.order, flow.unsent.pop_front(), IBV_WC_SUCCESS);
  }
  if (front_was_sent()) {
    switch (ack.status) {
      case wire::Status::no_receive:
      case wire::Status::not_ready:
      case wire::Status::busy:
        flow.paused = stall(flow, ack.status, ack.window);
        flow.resumable = flow.paused && ack.status == wire::Status::no_receive;
        break;
      case wire::Status::needs_direct:
        if (std::exchange(flow.rendezvous_only, true)) fail_front(flow, IBV_WC_REM_OP_ERR);
        break;
      case wire::Status::gone:
        give_up(flow, "its queue pair has gone");
        break;
      case wire::Status::wrong_qkey:
        fail_front(flow, IBV_WC_REM_INV_RD_REQ_ERR);
        break;
      case wire::Status::too_long:
      case wire::Status::invalid:
        fail_front(flow, IBV_WC_REM_INV_REQ_ERR);
        break;
      case wire::Status::bad_memory:
        fail_front(flow, IBV_WC_REM_OP_ERR);
        break;
      default:
        return false;
    }
  }
  if (!flow.unsent.empty()) schedule(flow);
  return true;
}

bool TxFlowTable::stall(TxFlow& flow, wire::Status status, uint32_t rnr_timer) {
  const Time now = Clock::now();
  const Clock::duration timeout = flow.sender.timeout_for(status, rnr_timer);
  const bool is_rnr = status == wire::Status::no_receive;
  flow.give_up_status = is_rnr ? IBV_WC_RNR_RETRY_EXC_ERR : IBV_WC_RETRY_EXC_ERR;
  if (timeout == 0s) {
    fail(flow, flow.give_up_status);
    return false;
  }
  if (timeout == Clock::duration::max()) {
    flow.give_up_at = kNever;
  } else if (flow.give_up_at == kNever) {
    flow.give_up_at = now + timeout;
  }
  flow.in_doubt_since = kNever;
  flow.retry_at = now + housekeeping_.jitter(kFirstRetry * (1 << flow.stalls));
  flow.stalls = std::min<uint8_t>(flow.stalls + 1, kMaxRetryDoublings);
  if (!is_rnr || flow.give_up_at != kNever) housekeeping_.request();
  return true;
}

void TxFlowTable::rewind(TxFlow& flow) {
  flow.unsent.prepend(flow.unacked);
  flow.in_flight = flow.rts_in_flight = 0;
  flow.needs_open = true;
}

void TxFlowTable::leave_channel(TxFlow& flow) {
  datagram_peers_.release(flow);
  if (flow.channel == nullptr) return;
  if (flow.channel->direct || flow.state == TxFlow::State::connecting) {
    flow.channel->fail(nullptr);
    // The device must be done with the program's buffers before the program hears of them.
    flow.channel->ring.stop_requests();
  }
  detach(flow);
}

// The next Open skips the WQE's sequence number.
void TxFlowTable::fail_front(TxFlow& flow, ibv_wc_status status) {
  VERBSHIM_ASSERT(flow.unacked.empty());
  scheduler_.complete(flow.order, flow.unsent.pop_front(), status);
  flow.needs_open = true;
  if (flow.sender.stops_on_error) fail(flow, IBV_WC_WR_FLUSH_ERR);
}

void TxFlowTable::fail(TxFlow& flow, ibv_wc_status status) {
  leave_channel(flow);
  rewind(flow);
  flow.unsent.prepend(flow.on_device);
  for (; !flow.unsent.empty(); status = flow.sender.stops_on_error ? IBV_WC_WR_FLUSH_ERR : status) {
    scheduler_.complete(flow.order, flow.unsent.pop_front(), status);
  }
  List<TxFlow, Queued>::remove(flow);
  flow.enter(TxFlow::State::idle);
  flow.awaits_write = flow.paused = flow.resumable = false;
  flow.absent_ports = flow.silences = flow.silences_on_path = flow.stalls = 0;
  flow.next_path.reset();
  flow.deadline = flow.give_up_at = flow.in_doubt_since = flow.linger_until = kNever;
  flow.retry_at = {};
  housekeeping_.request();
}

void TxFlowTable::give_up(TxFlow& flow, const char* why) {
  const auto& ud = flow.sender.ud;
  if (ud.qp != nullptr &&
      (flow.key.address.is_multicast() || (ud.for_unicast && !flow.peer.speaks_rd))) {
    leave_channel(flow);
    return ud_.adopt(flow) ? housekeeping_.request() : fail(flow, IBV_WC_LOC_QP_OP_ERR);
  }
  // The completion says only that it failed.
  log(LogLevel::warn, "%s: cannot reach %u at %s: %s", ctx_.device.name(), flow.key.number,
      flow.key.address.text().c_str(), why);
  fail(flow, IBV_WC_RETRY_EXC_ERR);
  flow.failed = flow.used = true;
  flow.peer.incarnation = flow.peer.pool = 0;
  flow.peer.port_choice = 0;
  // The LID may be another port's by the next try.
  if (Path& path = flow.paths.front(); path.attr.is_global == 0) {
    path.route.remote = flow.key.address;
    path.lacks_gid = true;
  }
}

void TxFlowTable::flush(TxEndpoint& sender) {
  for (auto& [key, peer] : sender.peers) {
    if (peer.flow && peer.flow->has_work()) fail(*peer.flow, IBV_WC_WR_FLUSH_ERR);
  }
  ud_.abandon(sender);
  sender.order.flush();
  scheduler_.completed.push_back(sender.order);
}

void TxFlowTable::discard(TxEndpoint& sender) {
  flush(sender);
  sender.queue.discard(sender.order);
  for (auto& [key, peer] : sender.peers) {
    if (peer.flow) sender.queue.discard(peer.flow->own_order);
  }
}

}  // namespace verbshim
