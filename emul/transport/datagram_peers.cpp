#include "emul/transport/datagram_peers.h"

namespace verbshim {
namespace {

constexpr size_t kMaxDatagramPeers = 1 << 16;
// A sender stops using a record well before the other end can have forgotten its own.
constexpr uint8_t kMaxAgeToSend = 1;
constexpr uint8_t kMaxAge = 4;

}  // namespace

// This is part of the wire format. It is the same from either end.
uint64_t DatagramPeers::pair_of(uint64_t pool, const Route& route) const {
  const auto term = [](uint64_t id, const Ip& address) {
    const auto halves = std::bit_cast<std::array<uint64_t, 2>>(address.bytes);
    return (id ^ halves[0] ^ halves[1]) * 0x9e3779b97f4a7c15ULL;
  };
  return term(own_pool_, route.local) + term(pool, route.remote);
}

DatagramPeer* DatagramPeers::find(uint64_t pair) {
  const auto found = peers_.find(pair);
  return found != peers_.end() ? &found->second : nullptr;
}

DatagramPeer* DatagramPeers::record_of(uint64_t pool, const Route& route) {
  const uint64_t pair = pair_of(pool, route);
  if (peers_.size() >= kMaxDatagramPeers && !peers_.contains(pair)) return nullptr;
  DatagramPeer& peer = peers_[pair];
  peer.pair = pair;
  peer.pool = pool;
  peer.route = route;
  peer.age = 0;
  return &peer;
}

bool DatagramPeers::adopt(TxFlow& flow) {
  if (!is_usable || flow.needs_connection || flow.rendezvous_only || flow.peer.incarnation == 0 ||
      flow.unsent.empty()) {
    return false;
  }
  DatagramPeer* peer = find(pair_of(flow.peer.pool, flow.path().route));
  if (peer == nullptr || !peer->ah || peer->qp_num == 0 || peer->age > kMaxAgeToSend ||
      !fits(*peer, flow.unsent.front())) {
    return false;
  }
  flows[flow.peer.flow_id] = &flow;
  ++peer->flows;
  flow.datagram_peer = peer;
  List<TxFlow, Queued>::remove(flow);
  flow.enter(TxFlow::State::datagram);
  flow.stream = flow.stalls = flow.roomy_acks = 0;
  flow.paused = flow.resumable = false;
  flow.used = true;
  flow.deadline = kNever;
  ready.push_back(flow);
  return true;
}

void DatagramPeers::release(TxFlow& flow) {
  if (flow.datagram_peer == nullptr) return;
  --std::exchange(flow.datagram_peer, nullptr)->flows;
  flows.erase(flow.peer.flow_id);
  List<TxFlow, Queued>::remove(flow);
  flow.enter(TxFlow::State::idle);
}

std::vector<std::shared_ptr<ibv_ah>> DatagramPeers::expire() {
  std::vector<std::shared_ptr<ibv_ah>> handles;
  for (auto each = peers_.begin(); each != peers_.end();) {
    DatagramPeer& peer = each->second;
    peer.age = std::min<uint8_t>(peer.age + 1, kMaxAge + 1);
    if (peer.age <= kMaxAge || peer.flows != 0) {
      ++each;
      continue;
    }
    handles.push_back(std::move(peer.ah));
    each = peers_.erase(each);
  }
  return handles;
}

}  // namespace verbshim
