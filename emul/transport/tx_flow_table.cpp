#include "emul/transport/tx_flow_table.h"

namespace verbshim {
namespace {

// This is half as long as a receiver remembers which messages it has had.
constexpr auto kMaxDoubt = 15min;
// Records of peers that only send to us are a convenience, and they must not grow without end.
constexpr size_t kMaxLearnedPeers = 1 << 18;
constexpr size_t kMaxPaths = 4;

std::string cause_of_timeout(const TxFlow& flow) {
  if (flow.local_error == 0) return "it has not answered within rd_timeout";
  return "this end could not connect within rd_timeout: " +
         std::generic_category().message(flow.local_error);
}

void add_path(TxFlow& flow, const Path& path) {
  const auto is_same = [&](const Path& known) { return known.leads_like(path); };
  if (path.refusal != nullptr || is_same(flow.path())) return;
  if (flow.channel == nullptr && flow.datagram_peer == nullptr && !flow.has_work()) {
    // Whether the peer has RD is still unknown if no connection could be tried.
    if (flow.path().refusal != nullptr) {
      List<TxFlow, Queued>::remove(flow);
      flow.enter(TxFlow::State::idle);
    }
    flow.paths = {path};
    flow.next_path.reset();
  } else if (flow.paths.size() < kMaxPaths && std::ranges::none_of(flow.paths, is_same)) {
    flow.paths.push_back(path);
  }
}

}  // namespace

TxFlow& TxFlowTable::flow_to(TxEndpoint& sender, const Path& path, uint32_t number) {
  const PeerKey key{path.route.remote, number};
  Peer& peer = sender.peers[key];
  if (peer.flow_id == 0) peer.flow_id = next_flow_id_++;
  if (!peer.flow) {
    peer.flow = std::make_unique<TxFlow>(sender, sender.orders_per_peer ? nullptr : &sender.order,
                                         peer, key, path);
    flows_.push_back(*peer.flow);
  }
  add_path(*peer.flow, path);
  return *(sender.last_flow = peer.flow.get());
}

void TxFlowTable::find_channel_for(TxFlow& flow) {
  flow.used = true;
  if (flow.state == TxFlow::State::plain) return ud_.ready.push_back(flow);
  if (flow.state == TxFlow::State::datagram) return datagram_peers_.ready.push_back(flow);
  if (flow.state != TxFlow::State::idle || flow.unsent.empty()) return;
  if (flow.path().refusal != nullptr) return give_up(flow, flow.path().refusal);
  if (!try_to_join(flow)) wait_for_channel(flow);
}

bool TxFlowTable::try_to_join(TxFlow& flow) {
  FrameChannel* channel = find_channel_(flow);
  if (channel == nullptr) {
    // Datagrams take only the first path.
    const bool is_rerouted = !paths_.path_for(flow).route.has_ends_of(flow.path().route);
    if (flow.in_doubt_since != kNever || is_rerouted || !datagram_peers_.adopt(flow)) return false;
    scheduler_.has_unconnected_flows = true;
    return true;
  }
  channel->tx_streams.reserve(std::bit_ceil(channel->tx_streams.size() + 1));
  attach(flow, *channel);
  return true;
}

void TxFlowTable::attach(TxFlow& flow, FrameChannel& channel) {
  List<TxFlow, Queued>::remove(flow);
  if (flow.in_doubt_since != kNever && Clock::now() - flow.in_doubt_since > kMaxDoubt) {
    return fail(flow, IBV_WC_RETRY_EXC_ERR);
  }
  channel.tx_streams.push_back(&flow);
  flow.stream = static_cast<uint16_t>(channel.tx_streams.size() - 1);
  flow.channel = &channel;
  flow.enter(TxFlow::State::open);
  flow.next_path.reset();
  flow.needs_open = true;
  flow.paused = flow.resumable = flow.needs_connection = false;
  // What has waited is worth full frames.
  channel.backlog += wire::kMaxEager;
  schedule(flow);
}

void TxFlowTable::on_raw_offer(FrameChannel& channel, const wire::RawOffer& offer) {
  TxFlow* flow =
      offer.stream < channel.tx_streams.size() ? channel.tx_streams[offer.stream] : nullptr;
  // On a raw channel the device retries after an RNR without end.
  if (flow == nullptr || channel.raw || flow->next_channel != nullptr || flow->peer.needs_frames ||
      flow->sender.timeout_for(wire::Status::no_receive, 0) != Clock::duration::max() ||
      !ctx_.capabilities.acks_mean_delivery()) {
    return;
  }
  flow->raw_qkey = offer.qkey;
  offered.push_back(*flow);
  housekeeping_.request();
}

void TxFlowTable::try_to_move(TxFlow& flow) {
  FrameChannel& next = *flow.next_channel;
  if (!next.is_open()) return;
  if (flow.paused || flow.peer.needs_frames) return cancel_move(flow);
  flow.window = 0;
  if (flow.has_in_flight()) return;
  flow.next_channel = nullptr;
  next.mover = nullptr;
  flow.window = TxFlow::kFirstWindow;
  if (flow.channel->direct) scheduler_.close(*flow.channel);
  detach(flow);
  attach(flow, next);
}

void TxFlowTable::cancel_move(TxFlow& flow) {
  List<TxFlow, Offered>::remove(flow);
  FrameChannel* next = std::exchange(flow.next_channel, nullptr);
  if (next == nullptr) return;
  next->mover = nullptr;
  next->fail(nullptr);
  flow.window = std::max(flow.window, 1U);
}

void TxFlowTable::move_to_connection(TxFlow& flow) {
  datagram_peers_.release(flow);
  if (flow.has_in_flight()) flow.in_doubt_since = std::min(flow.in_doubt_since, Clock::now());
  rewind(flow);
  flow.needs_connection = true;
  flow.stalls = 0;
  flow.retry_at = {};
  schedule(flow);
  // That pass frees it, if it has nothing to send.
  housekeeping_.request();
}

void TxFlowTable::detach(TxFlow& flow) {
  cancel_move(flow);
  FrameChannel& channel = *std::exchange(flow.channel, nullptr);
  if (channel.initiator == &flow) {
    channel.initiator = nullptr;
  } else {
    channel.tx_streams[flow.stream] = nullptr;
    if (channel.is_closing()) scheduler_.ready.push_back(channel);
  }
  List<TxFlow, Queued>::remove(flow);
  flow.enter(TxFlow::State::idle);
}

void TxFlowTable::wait_for_channel(TxFlow& flow) {
  List<TxFlow, Queued>::remove(flow);
  flow.enter(TxFlow::State::waiting);
  flow.since = Clock::now();
  waiting.push_back(flow);
  housekeeping_.request();
}

TxFlow& TxFlowTable::abandon_attempt(FrameChannel& channel) {
  TxFlow& flow = *channel.initiator;
  leave_channel(flow);
  flow.enter(TxFlow::State::waiting);
  const auto is_younger = [&](const TxFlow& other) { return other.since > flow.since; };
  waiting.insert(std::find_if(waiting.begin(), waiting.end(), is_younger), flow);
  return flow;
}

void TxFlowTable::on_channel_lost(FrameChannel& channel) {
  const Time now = Clock::now();
  if (TxFlow* mover = channel.mover) {
    cancel_move(*mover);
    if (!mover->unsent.empty()) schedule(*mover);
  }
  for (TxFlow* flow : channel.tx_streams) {
    if (flow == nullptr) continue;
    detach(*flow);
    if (flow->has_in_flight()) {
      flow->deadline = std::min(flow->deadline, now + ctx_.options.rd_timeout);
      flow->in_doubt_since = std::min(flow->in_doubt_since, now);
    }
    flow->awaits_write = false;
    // Nobody knows whether RDMA in flight has run, so it is never tried again.
    // The same goes for an invalidation.
    if (flow->is_invalidating()) {
      const ibv_wc_status cause = flow->unacked.front().status;
      fail(*flow, cause != IBV_WC_SUCCESS ? cause : IBV_WC_RETRY_EXC_ERR);
    }
    if (!flow->on_device.empty() && flow->sender.stops_on_error) fail(*flow, IBV_WC_RETRY_EXC_ERR);
    while (!flow->on_device.empty()) {
      scheduler_.complete(flow->order, flow->on_device.pop_front(), IBV_WC_RETRY_EXC_ERR);
    }
    rewind(*flow);
    if (channel.is_unreachable) paths_.avoid(*flow, channel.path);
    if (flow->has_work()) wait_for_channel(*flow);
  }
}

bool TxFlowTable::avoid_path(TxFlow& flow, const RailPath& failed) {
  if (!paths_.avoid(flow, failed)) return false;
  for (TxFlow& other : waiting) {
    if (other.peer.pool == flow.peer.pool && other.path().route.has_ends_of(flow.path().route))
      paths_.avoid(other, failed);
  }
  return true;
}

void TxFlowTable::learn(TxEndpoint& sender, const PeerKey& key, uint64_t incarnation,
                        uint64_t pool) {
  if (incarnation == 0 || (sender.peers.size() >= kMaxLearnedPeers && !sender.peers.contains(key)))
    return;
  Peer& peer = sender.peers[key];
  if (peer.incarnation == incarnation) return;
  if (TxFlow* flow = peer.flow.get()) {
    const bool is_idle_and_plain = flow->state == TxFlow::State::plain && !flow->has_work();
    if (peer.incarnation != 0 || is_idle_and_plain) fail(*flow, IBV_WC_RETRY_EXC_ERR);
    flow->failed = false;
  }
  peer.incarnation = incarnation;
  peer.pool = pool;
  peer.speaks_rd = true;
}

void TxFlowTable::check_timers(Time now) {
  flows_.for_each([&](TxFlow& flow) { check_timers(flow, now); });
}

void TxFlowTable::check_timers(TxFlow& flow, Time now) {
  const bool is_open = flow.state == TxFlow::State::open;
  if (flow.has_work()) {
    if (now >= flow.give_up_at) return fail(flow, flow.give_up_status);
    // The Watchdog sees to the peer of an open flow.
    if (!is_open && now >= flow.deadline) {
      if (flow.paths.size() == 1) return give_up(flow, cause_of_timeout(flow).c_str());
      leave_channel(flow);
      flow.paths.erase(flow.paths.begin());
      flow.next_path.reset();
      flow.deadline = kNever;
      return wait_for_channel(flow);
    }
    housekeeping_.schedule(std::min(is_open ? kNever : flow.deadline, flow.give_up_at));
  }
  if (is_open && flow.paused && !flow.resumable) {
    if (now < flow.retry_at) return housekeeping_.schedule(flow.retry_at);
    flow.paused = false;
    schedule(flow);
  }
  if (flow.channel != nullptr || flow.has_work()) return;
  // Its last completions are handed out at the end of this pass.
  if (flow.own_order.oldest != nullptr) return housekeeping_.schedule(now);

  // A peer stays plain, on datagrams, or dead, for as long as the program sends to it.
  if (flow.state == TxFlow::State::plain || flow.state == TxFlow::State::datagram || flow.failed) {
    if (std::exchange(flow.used, false)) flow.since = now;
    const Time expiry = flow.since + ctx_.options.pool_idle;
    if (now < expiry) return housekeeping_.schedule(expiry);
    if (flow.failed) flow.peer.speaks_rd = false;
  }
  datagram_peers_.release(flow);
  if (flow.sender.last_flow == &flow) flow.sender.last_flow = nullptr;
  flow.peer.flow.reset();
}

}  // namespace verbshim
