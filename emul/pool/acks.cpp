// What a sender does with the answers that it gets.
#include <algorithm>

#include "emul/pool/pool.h"

namespace verbshim {
namespace {

using namespace std::chrono_literals;
using wire::Verdict;

// The count of receives in an ack is out of date, and most programs repost at once.
constexpr uint32_t kLeastWindow = 8;
constexpr auto kFirstRetry = 5ms;
constexpr uint8_t kMostRetryDoublings = 7;
// Records of peers that only send to us are a convenience, and they must not grow without end.
constexpr size_t kMostLearnedPeers = 1 << 18;

}  // namespace

bool Pool::on_ack(Connection& connection, const wire::Ack& ack) {
  if (ack.channel >= connection.channels.size()) return false;
  Flow* found = connection.channels[ack.channel];
  if (found == nullptr) return true;
  Flow& flow = *found;
  flow.deadline = kNever;

  bool progressed = false;
  while (!flow.messages.empty() && wire::precedes(flow.messages.front()->sequence, ack.sequence)) {
    Request& request = flow.messages.pop_front();
    if (request.record.kind == wire::Kind::offer) --flow.offers;
    --flow.in_flight;
    request.done = true;
    progressed = true;
  }
  if (progressed) [[likely]] {
    unsettled_.push_back(flow.sender);
    flow.stalls = 0;
    flow.give_up_at = kNever;
    flow.doubt_since = kNever;
    connection.carried = true;
  }
  if (ack.verdict != Verdict::ok) return on_stop(flow, ack);
  flow.window = std::max(ack.window, flow.paused ? 1 : kLeastWindow);
  if (flow.resumable) flow.paused = flow.resumable = false;
  if (!flow.unsent.empty()) schedule(flow);
  return true;
}

bool Pool::on_stop(Flow& flow, const wire::Ack& ack) {
  if (!flow.connection->grants.empty()) return false;
  rewind(flow);
  // The receiver may have had more, on an earlier connection, than has been sent again.
  for (Request* request = flow.unsent.front(); request != nullptr && request->transmitted &&
                                               wire::precedes(request->sequence, ack.sequence);
       request = flow.unsent.front()) {
    finish(flow.sender, flow.unsent.pop_front(), IBV_WC_SUCCESS);
  }
  const Request* refused = flow.unsent.front();
  if (refused != nullptr && refused->transmitted) {
    switch (ack.verdict) {
      case Verdict::no_receive:
      case Verdict::not_ready:
      case Verdict::busy:
        if (!stall(flow, ack.verdict, ack.window)) break;
        flow.paused = true;
        flow.resumable = ack.verdict == Verdict::no_receive;
        break;
      case Verdict::needs_direct:
        if (std::exchange(flow.offers_only, true)) fail_front(flow, IBV_WC_REM_OP_ERR);
        break;
      case Verdict::gone:
        give_up(flow, "its queue pair has gone");
        break;
      case Verdict::wrong_qkey:
        fail_front(flow, IBV_WC_REM_INV_RD_REQ_ERR);
        break;
      case Verdict::too_long:
      case Verdict::invalid:
        fail_front(flow, IBV_WC_REM_INV_REQ_ERR);
        break;
      case Verdict::bad_memory:
        fail_front(flow, IBV_WC_REM_OP_ERR);
        break;
      default:
        return false;
    }
  }
  if (!flow.unsent.empty()) schedule(flow);
  return true;
}

// The receiver is alive and takes nothing. Returns false if the sender will not wait for it.
bool Pool::stall(Flow& flow, Verdict verdict, uint32_t rnr_timer) {
  const Time now = Clock::now();
  const Clock::duration patience = flow.sender.patience(verdict, rnr_timer);
  flow.give_up_status =
      verdict == Verdict::no_receive ? IBV_WC_RNR_RETRY_EXC_ERR : IBV_WC_RETRY_EXC_ERR;
  if (patience == Clock::duration::zero()) {
    fail_flow(flow, flow.give_up_status);
    return false;
  }
  if (patience == Clock::duration::max()) {
    flow.give_up_at = kNever;
  } else if (flow.give_up_at == kNever) {
    flow.give_up_at = now + patience;
  }
  flow.doubt_since = kNever;
  flow.not_before = now + jitter(kFirstRetry * (1 << flow.stalls));
  flow.stalls = std::min<uint8_t>(flow.stalls + 1, kMostRetryDoublings);
  if (verdict != Verdict::no_receive || flow.give_up_at != kNever) call_background();
  return true;
}

bool Pool::on_grant(Connection& connection, const wire::Grant& grant) {
  const auto ahead = [&](uint16_t position) { return uint16_t(position - connection.position()); };
  if (!connection.direct || !connection.active || connection.grants.full() ||
      ahead(grant.position) >= connection.credits() ||
      (!connection.grants.empty() &&
       ahead(grant.position) <= ahead(connection.grants.back().position))) {
    return false;
  }
  connection.grants.spare() = grant;
  connection.grants.grow();
  return true;
}

void Pool::on_operation_done(Connection& connection, const ibv_wc& wc) {
  --connection.operations;
  connection.heard = connection.carried = true;
  Flow* flow = connection.channels.empty() ? nullptr : connection.channels.front();
  const bool is_operation =
      wc.wr_id == Connection::wr_id(connection.index, Connection::Work::operation);
  if (flow != nullptr && is_operation && !flow->operations.empty()) {
    Request& request = flow->operations.pop_front();
    const bool holds = request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    if (holds) flow->holding = false;
    if (wc.status != IBV_WC_SUCCESS) {
      // Nobody knows whether it ran, so it is never tried again.
      finish(flow->sender, request,
             wc.status == IBV_WC_WR_FLUSH_ERR ? IBV_WC_RETRY_EXC_ERR : wc.status);
    } else if (holds) {
      request.traits = 0;
      RequestFifo message;
      message.push_back(request);
      flow->unsent.prepend(message);
    } else {
      finish(flow->sender, request, IBV_WC_SUCCESS);
    }
    flow->deadline = kNever;
  }
  if (wc.status != IBV_WC_SUCCESS) break_connection(connection, ibv_wc_status_str(wc.status));
  if (!connection.is_open()) {
    if (connection.operations == 0) call_background();
    return;
  }
  if (flow != nullptr && !flow->unsent.empty()) schedule(*flow);
  busy_.push_back(connection);
}

void Pool::rewind(Flow& flow) {
  flow.unsent.prepend(flow.messages);
  flow.in_flight = 0;
  flow.offers = 0;
  flow.needs_open = true;
}

// Fails every request of the flow, and leaves it with no connection.
void Pool::fail_flow(Flow& flow, ibv_wc_status status) {
  if (Connection* connection = flow.connection) {
    // The device must be done with the program's buffers before the program hears of them.
    if (connection->direct || flow.state == Flow::State::connecting) {
      break_connection(*connection, nullptr);
      if (connection->operations != 0) host_.device.move_to(connection->qp(), IBV_QPS_ERR);
    }
    unbind(flow);
  }
  rewind(flow);
  flow.unsent.prepend(flow.operations);
  for (; !flow.unsent.empty(); status = flow.sender.stops_on_error ? IBV_WC_WR_FLUSH_ERR : status) {
    finish(flow.sender, flow.unsent.pop_front(), status);
  }
  List<Flow, Queued>::remove(flow);
  flow.state = Flow::State::idle;
  flow.holding = flow.paused = flow.resumable = false;
  flow.absent_ports = flow.silences = flow.stalls = 0;
  flow.deadline = flow.give_up_at = flow.doubt_since = kNever;
  flow.not_before = {};
  call_background();
}

// A peer has said who it is, so a reply needs no handshake of its own.
void Pool::learn(Sender& sender, const PeerKey& key, uint64_t incarnation, uint64_t pool) {
  if (incarnation == 0 ||
      (sender.peers.size() >= kMostLearnedPeers && !sender.peers.contains(key))) {
    return;
  }
  Peer& peer = sender.peers[key];
  if (peer.incarnation == incarnation) return;
  Flow* flow = peer.flow.get();
  if (flow != nullptr && peer.incarnation != 0) {
    fail_flow(*flow, IBV_WC_RETRY_EXC_ERR);
  } else if (flow != nullptr && flow->state == Flow::State::plain && !flow->has_work()) {
    flow->state = Flow::State::idle;
  }
  if (flow != nullptr) flow->failed = false;
  peer.incarnation = incarnation;
  peer.pool = pool;
  peer.speaks_rd = true;
}

}  // namespace verbshim
