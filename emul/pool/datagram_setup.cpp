#include "emul/pool/datagram_setup.h"

namespace verbshim {
namespace {

// No connection has this key, so these steps run one at a time.
constexpr ConnectionManager::Key kSetupKey = 1;

}  // namespace

void DatagramSetup::run(bool is_crowded, Time now) {
  if (ctx_.device.is_iwarp()) return;
  for (Connection& connection : cache_.all()) {
    if (has_failed_ || !connection.is_open() || connection.direct ||
        (connection.features & wire::kDatagrams) == 0 || connection.peer_pool == cache_.pool_id ||
        !(is_crowded || connection.peer_takes_datagrams) ||
        std::exchange(connection.has_datagram_setup, true)) {
      continue;
    }
    DatagramPeer peer;
    peer.pool = connection.peer_pool;
    peer.route = connection.route;
    peer.way = connection.way;
    peer.grh = connection.grh;
    peer.max_bytes = std::min(wire::kMaxDatagram, 128U << connection.mtu);
    cache_.manager.post(kSetupKey, [this, key = connection.key, peer, is_crowded] {
      try {
        const Device::Probing quietly;
        prepare(key, peer, is_crowded);
      } catch (const std::exception& error) {
        has_failed_ = !transport_.datagrams.socket;
        log(LogLevel::info, "%s: no datagrams to %s: %s", ctx_.device.name(),
            peer.route.remote.text().c_str(), error.what());
      }
    });
  }

  if (transport_.datagram_peers.empty()) return;
  if (now >= next_expiry_) {
    next_expiry_ = now + ctx_.options.pool_idle;
    cache_.manager.post(kSetupKey, [this] {
      // After a failure the records go the next time.
      attempt([this] {
        auto unused = transport_.datagram_peers.expire();
        cache_.manager.unlocked([&] { unused.clear(); });
        std::erase_if(handles_, [](const auto& entry) { return entry.second.expired(); });
      });
    });
  }
  transport_.housekeeping.schedule(next_expiry_);
}

void DatagramSetup::open_socket(uint8_t port) {
  const size_t cq = cache_.claim_cq(DatagramSocket::kCqEntries);
  transport_.datagrams.socket =
      cache_.manager.unlocked([&, on = engine_.internal_cqs()[cq].cq.get()] {
        return std::make_unique<DatagramSocket>(ctx_.device, cache_.pd.get(), on, port);
      });
  engine_.counters().pinned_bytes.add(transport_.datagrams.socket->send_bytes());
  transport_.datagram_peers.is_usable = true;
}

void DatagramSetup::add_receives(uint32_t wanted) {
  for (DatagramSocket& socket = *transport_.datagrams.socket; socket.receives() < wanted;) {
    PinnedBuffer chunk = cache_.manager.unlocked(
        [&] { return PinnedBuffer(ctx_.device, cache_.pd.get(), DatagramSocket::kChunkBytes); });
    engine_.counters().pinned_bytes.add(chunk.size());
    socket.add_receives(std::move(chunk));
  }
}

void DatagramSetup::prepare(ConnectionManager::Key key, const DatagramPeer& peer, bool is_crowded) {
  if (has_failed_) return;
  if (!transport_.datagrams.socket) open_socket(peer.way.port_num);
  const DatagramSocket& socket = *transport_.datagrams.socket;
  if (socket.port != peer.way.port_num || !transport_.datagram_peers.is_usable) return;
  add_receives(DatagramSocket::kReceivesInAChunk);

  std::weak_ptr<ibv_ah>& known = handles_[{peer.route.local.bytes, peer.route.remote.bytes}];
  std::shared_ptr<ibv_ah> ah = known.lock();
  if (!ah) {
    known = ah =
        cache_.manager.unlocked([&] { return ctx_.device.create_ah(cache_.pd.get(), peer.way); });
  }
  DatagramPeer* record = transport_.datagram_peers.record_of(peer.pool, peer.route);
  if (record == nullptr) return;
  record->way = peer.way;
  record->grh = peer.grh;
  record->max_bytes = peer.max_bytes;
  record->ah = std::move(ah);
  if (Connection* connection = cache_.find(key); connection != nullptr && connection->is_open()) {
    connection->add_extension(wire::Kind::datagram_port, wire::DatagramPort{socket.qp_num()});
    transport_.scheduler.ready.push_back(*connection);
    transport_.transmit();
  }
  if (is_crowded) add_receives(DatagramSocket::kMaxReceives);
}

void DatagramSetup::close() {
  std::unique_lock guard(engine_.polling().lock);
  transport_.datagram_peers.is_usable = false;
  const auto peers = transport_.datagram_peers.take_all();
  const std::unique_ptr<DatagramSocket> socket = std::move(transport_.datagrams.socket);
  guard.unlock();
}

}  // namespace verbshim
