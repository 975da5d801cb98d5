#include "emul/pool/connection_cache.h"

#include "common/log.h"
#include "emul/transport/grh.h"

namespace verbshim {
namespace {

// These are RC ack time-outs, as powers of two of 4.096 us. A shared connection that breaks loses
// nothing, so it retries soon; on a direct one a break fails the RDMA in flight.
constexpr uint8_t kSharedAckTimeout = 14;
constexpr uint8_t kDirectAckTimeout = 16;
constexpr auto kRetryAfterFault = 100ms;
constexpr int kCqEntries = 16384;
constexpr int kMaxWaitsForAFlush = 2000;

constexpr uint8_t kRnrTimer = 12;  // 0.64 ms, for an SRQ that has fewer frames than credits.

ibv_qp_cap capacity_of(const Connection& connection, uint32_t max_sge) {
  ibv_qp_cap cap{FrameRing::kSlots, wire::kMaxDepth, 1, 1, 0};
  if (connection.direct && connection.active) {
    cap.max_send_wr += FrameRing::kMaxRequests;
    cap.max_send_sge = max_sge;
  } else if (connection.direct) {
    cap.max_recv_wr += connection.raw ? connection.most_receives : wire::kMaxRts;
    cap.max_recv_sge = max_sge;
  }
  return cap;
}

int cq_entries(const Connection& connection) {
  const ibv_qp_cap cap = capacity_of(connection, 1);
  return static_cast<int>(cap.max_send_wr + cap.max_recv_wr);
}

const char* cause_of_refusal(const Connection& connection, int error) {
  if (error == EMFILE || error == ENFILE) return "it has no more file descriptors; raise ulimit -n";
  if (error != ENOMEM && error != EPERM && error != EAGAIN) return "the device refuses a queue";
  const bool lacks_memory = connection.cq && connection.ring.slab() == nullptr;
  return lacks_memory ? "it cannot lock more memory; raise RLIMIT_MEMLOCK (ulimit -l)"
                      : "the device gives no more queues";
}

}  // namespace

ConnectionCache::ConnectionCache(Engine& engine, Transport& transport)
    : pool_id(transport.pool_id),
      manager(engine.polling().lock),
      quota(engine.ctx().device.name(), pool_id, [&engine] { engine.wake_background(); }),
      frames(engine, manager),
      engine_(engine),
      device_(engine.ctx().device),
      transport_(transport) {}

Connection* ConnectionCache::find(ConnectionManager::Key key) const {
  const auto index = static_cast<uint32_t>(key);
  Connection* connection = index < connections_.size() ? connections_[index].get() : nullptr;
  return connection != nullptr && connection->key == key ? connection : nullptr;
}

Connection* ConnectionCache::shared_for(const TxFlow& flow) const {
  if (flow.peer.incarnation == 0 || flow.needs_direct()) return nullptr;
  Connection* coming = nullptr;
  for (Connection& connection : all()) {
    if (connection.direct || connection.peer_pool != flow.peer.pool || connection.is_closing() ||
        connection.is_broken() || connection.tx_streams.size() == wire::kMaxStreams ||
        !connection.route.has_ends_of(flow.path().route) ||
        !transport_.paths.suits(flow, connection.path)) {
      continue;
    }
    if (connection.is_open()) return &connection;
    coming = &connection;
  }
  return coming;
}

Connection& ConnectionCache::add(uint8_t rail) {
  auto gap = std::find(connections_.begin(), connections_.end(), nullptr);
  if (gap == connections_.end()) gap = connections_.emplace(gap);
  *gap = std::make_unique<Connection>(device_of(rail), transport_.housekeeping,
                                      gap - connections_.begin());
  (*gap)->path.rail = rail;
  made_ = std::max(made_ + 1, 1U);
  (*gap)->key = uint64_t{made_} << 32 | (*gap)->ring.index;
  return **gap;
}

void ConnectionCache::post(ConnectionManager::Key key, Step step) {
  manager.post(key, [this, key, step = std::move(step)] {
    Connection* connection = find(key);
    if (connection == nullptr || connection->is_broken()) return;
    try {
      step(*connection);
    } catch (const std::exception& error) {
      if (connection->is_broken()) return;
      log(connection->is_probe() ? LogLevel::debug : LogLevel::info,
          "%s: cannot connect with %s: %s", connection->ring.device().name(),
          connection->path.route.remote.text().c_str(), error.what());
      if (connection->initiator != nullptr) {
        TxFlow& flow = transport_.tx_flows.abandon_attempt(*connection);
        flow.retry_at = Clock::now() + transport_.housekeeping.jitter(kRetryAfterFault);
        flow.local_error = errno_of(error);
        if (connection->is_rerouted() || errno_of(error) != ENOMEM)
          transport_.tx_flows.avoid_path(flow, connection->path);
      }
      connection->fail(nullptr);
    }
  });
}

void ConnectionCache::sleep_in(Connection& connection, const std::function<void()>& call) {
  VERBSHIM_ASSERT(manager.is_running(connection.key));
  manager.unlocked(call);
  if (connection.is_broken()) fail(ECANCELED);
}

size_t ConnectionCache::claim_cq(int entries, uint8_t rail) {
  std::vector<Engine::InternalCq>& cqs = engine_.internal_cqs();
  EventChannel* standby = rail != 0 ? &standbys[rail - 1].channel : nullptr;
  size_t index = engine_.find_room(entries, standby);
  if (index == cqs.size()) {
    const int size = std::min(kCqEntries, device_of(rail).limits().max_cqe);
    engine_.add_internal_cq(
        manager.unlocked([&] { return engine_.create_internal_cq(size, standby); }),
        size - std::min<int>(FrameSrq::kMaxFrames, size / 2), standby);
    index = cqs.size() - 1;
  }
  cqs[index].room -= entries;
  engine_.review_internal_cqs();
  return index;
}

void ConnectionCache::fence(const FrameChannel& successor, uint64_t source_incarnation,
                            uint32_t target) {
  const PeerHost* host = transport_.paths.find(successor.route);
  if (host == nullptr) return;
  const ConnectionManager::Key made = at(successor.ring.index)->key;
  for (Connection& old : all()) {
    // A record that is late on a dead path must not cut the connection that has replaced it.
    if (!old.allows_rdma() || old.path == successor.path || old.peer_pool != successor.peer_pool ||
        old.hello.source_incarnation != source_incarnation || old.hello.target != target ||
        (old.key > made && successor.path != host->current) || old.had_error) {
      continue;
    }
    old.had_error = true;
    old.fail(nullptr);
    if (old.ring.qp() != nullptr) old.ring.device().move_to(old.ring.qp(), IBV_QPS_ERR);
  }
}

ibv_pd* ConnectionCache::pd_for(Connection& connection, ibv_pd* direct_pd) {
  if (connection.path.rail == 0) return connection.direct ? direct_pd : pd.get();
  Standby& standby = standbys[connection.path.rail - 1];
  if (!connection.direct) return standby.pd.get();
  connection.ring.keys = std::make_unique<MirroredKeys>(standby.mirror, direct_pd->handle);
  return connection.ring.keys->pd();
}

// Each connection gets a new queue pair, since the kernel rejects a number that it has just seen.
Owned<ibv_qp> ConnectionCache::make_qp(Connection& connection, ibv_pd* direct_pd,
                                       uint32_t max_sge) try {
  const Device::Probing quietly;
  const Device& device = connection.ring.device();
  connection.cq = claim_cq(cq_entries(connection), connection.path.rail);
  ibv_pd* const domain = pd_for(connection, direct_pd);
  frames.attach(connection, domain);
  ibv_qp_cap cap = capacity_of(connection, max_sge);
  const FrameSrq* srq = connection.ring.srq();
  if (srq != nullptr) cap.max_recv_wr = cap.max_recv_sge = 0;
  return manager.unlocked([&, cq = engine_.internal_cqs()[*connection.cq].cq.get()] {
    ibv_srq* const receives = srq != nullptr ? srq->get() : nullptr;
    // An inline send saves the device a read of memory. Some devices grant what they do not do.
    if (connection.path.rail == 0 && engine_.ctx().capabilities.has_inline_data()) {
      try {
        cap.max_inline_data = FrameRing::kInlineBytes;
        Owned<ibv_qp> qp = device.create_hidden_qp(domain, cq, cq, cap, receives);
        connection.ring.max_inline = FrameRing::kInlineBytes;
        return qp;
      } catch (const std::system_error& error) {
        if (errno_of(error) != EINVAL) throw;
        cap.max_inline_data = 0;
      }
    }
    return device.create_hidden_qp(domain, cq, cq, cap, receives);
  });
} catch (const std::system_error& error) {
  // A device that has failed says nothing about the room on the others.
  if (errno_of(error) != EIO || transport_.paths.find(connection.route) == nullptr)
    note_refusal(connection, error);
  throw;
}

// While the process has some connections, flows can take turns at those.
void ConnectionCache::note_refusal(Connection& connection, const std::system_error& error) {
  log(quota.note_refusal(Clock::now()) ? LogLevel::warn : LogLevel::debug,
      "%s: the pool goes on with %u connections, since %s: %s", connection.ring.device().name(),
      quota.qps(), cause_of_refusal(connection, errno_of(error)), error.what());
  if (quota.qps() == 0) {
    connection.rejection.reset();
  } else if (connection.initiator != nullptr) {
    connection.initiator->deadline = kNever;
  }
}

void ConnectionCache::create_qp(Connection& connection, ibv_pd* direct_pd, uint32_t max_sge) {
  max_sge = std::clamp<uint32_t>(connection.ring.device().limits().max_sge, 1, max_sge);
  if (connection.raw) {
    const uint32_t most = std::max(device_.limits().max_qp_wr / 2, 1);
    connection.most_receives = std::min(FrameRing::kMaxPreposted, most);
  } else if (connection.direct) {
    connection.active ? connection.rendezvous_tx.enable()
                      : connection.rendezvous_rx.enable(max_sge);
  }
  Owned<ibv_qp> qp = make_qp(connection, direct_pd, max_sge);
  manager.unlocked([&] {
    Owned<ibv_qp> made = std::move(qp);  // So that a failure destroys it without the lock.
    move_to(connection, made.get(), IBV_QPS_INIT, 0, 0);
    // Nothing reads this before the first frame has come.
    if (!connection.is_rerouted())
      connection.grh = incoming_grh(device_, connection.route, connection.id.get()->port_num);
    qp = std::move(made);
  });
  if (const PeerHost* host = transport_.paths.find(connection.route);
      host != nullptr && connection.is_rerouted()) {
    connection.grh = host->grh;
    connection.way = host->way;
  }
  connection.qp_num = qp->qp_num;
  const bool started = connection.ring.start(std::move(qp), connection.raw ? 1 : wire::kMinDepth);
  engine_.counters().connections.add();
  quota.count_qp(1);
  if (connection.ring.srq() != nullptr) {
    // The number's last holder may be on its way out, with completions left.
    if (on_srqs_.contains(connection.qp_num)) engine_.drain();
    on_srqs_[connection.qp_num] = &connection;
  }
  if (!started || connection.is_broken()) fail(EIO);
}

void ConnectionCache::move_to(Connection& connection, ibv_qp* qp, ibv_qp_state state,
                              uint8_t reads_out, uint8_t reads_in) const {
  ibv_qp_attr attr{};
  const int mask = connection.id.attributes_for(state, attr);
  // The kernel always offers remote write.
  attr.qp_access_flags = connection.active ? 0 : connection.access & ~wire::Answer::kWrongQkey;
  attr.max_rd_atomic = reads_out;
  attr.max_dest_rd_atomic = reads_in;
  attr.min_rnr_timer = kRnrTimer;
  attr.timeout = connection.direct ? kDirectAckTimeout : kSharedAckTimeout;
  if (state == IBV_QPS_RTR) {
    if (connection.return_path) {
      attr.ah_attr.dlid = be16toh(connection.return_path->dlid);
      attr.ah_attr.sl = connection.return_path->sl;
    }
    // Nothing reads these before the connection is open.
    if (!connection.is_rerouted()) connection.way = attr.ah_attr;
    connection.mtu = attr.path_mtu;
  }
  check(connection.ring.device().modify(qp, attr, mask));
}

void ConnectionCache::move_to_rts(Connection& connection, uint8_t peer_depth, uint8_t reads_out,
                                  uint8_t reads_in) {
  connection.ring.take_credit(connection.raw ? 1 : peer_depth);
  // On iWARP the kernel moves the queue pair as it connects.
  if (!device_.is_iwarp()) {
    sleep_in(connection, [&] {
      move_to(connection, connection.ring.qp(), IBV_QPS_RTR, reads_out, reads_in);
      move_to(connection, connection.ring.qp(), IBV_QPS_RTS, reads_out, reads_in);
      if (connection.active) connection.id.establish();
    });
  }
  if (connection.flushed || connection.had_error) fail(ECONNRESET);
}

void ConnectionCache::mark_open(Connection& connection) {
  const Time now = Clock::now();
  if (!connection.active) first_frame_time += (now - connection.since - first_frame_time) / 4;
  connection.enter(Connection::State::open);
  connection.since = connection.last_heard = connection.last_carried = now;
  connection.deadline = kNever;
  connection.has_opened = true;
  engine_.counters().connects.add();
  // A flow to a live host does not time out while it waits for a slot, until it has had its tries.
  for (TxFlow& flow : transport_.tx_flows.waiting) {
    if (flow.key.address == connection.route.remote && flow.silences < TxFlow::kMaxSilences &&
        flow.retry_at <= now) {
      flow.deadline = std::max(flow.deadline, now + engine_.ctx().options.rd_timeout / 2);
    }
  }
  // Only a lack of memory throws here, and the connection works without a standby.
  attempt([&] { transport_.paths.on_open(connection); });
  transport_.scheduler.ready.push_back(connection);
  transport_.housekeeping.request();
  log(LogLevel::info, "%s: connected to %s over RC queue pair %u%s, with wire version %u",
      connection.ring.device().name(), connection.path.route.remote.text().c_str(),
      connection.ring.qp()->qp_num,
      connection.raw      ? ", for one flow's bare messages"
      : connection.direct ? ", for one flow"
                          : "",
      connection.version);
}

void ConnectionCache::destroy_later(Connection& connection) {
  connection.fail(nullptr);
  manager.post(connection.key, [this, key = connection.key] { destroy(key); });
  connection.is_being_destroyed = true;
}

void ConnectionCache::destroy_now(Connection& connection) {
  connection.fail(nullptr);
  manager.run_now(connection.key, [this, key = connection.key] { destroy(key); });
}

void ConnectionCache::destroy_if(const std::function<bool(const Connection&)>& is_doomed) {
  // All of them stop before the lock is let go for the first.
  for (Connection& connection : all()) {
    if (is_doomed(connection)) connection.fail(nullptr);
  }
  for (size_t i = 0; i < connections_.size(); ++i) {
    if (connections_[i] && is_doomed(*connections_[i])) destroy_now(*connections_[i]);
  }
}

// The sender has completed the messages that have landed, so their completions must all be taken
// before a destroy can drop them. The first flush comes behind the last.
void ConnectionCache::await_recall(Connection& connection) {
  transport_.raw_receiver.recall(connection);
  for (int waits = 0; RawReceiver::is_reserving(connection) && waits < kMaxWaitsForAFlush;
       ++waits) {
    if (waits != 0) manager.unlocked([] { std::this_thread::sleep_for(1ms); });
    engine_.drain();
    if (connection.has_lost_device) return;
  }
}

void ConnectionCache::destroy(ConnectionManager::Key key) noexcept {
  Connection* const connection = find(key);
  if (connection == nullptr) return;
  // Only a lack of memory throws here, and the connection must go all the same.
  connection->is_being_destroyed = true;
  if (connection->initiator != nullptr) transport_.tx_flows.abandon_attempt(*connection);
  FrameRing& ring = connection->ring;
  // A vendor's destroy may drop the frames that have arrived, or leave completions behind.
  const auto drain = [&] {
    if (connection->qp_num != 0) engine_.drain();
  };
  attempt(drain);
  // A device that refuses RDMA fails the queue pair, and no completion says why.
  if (connection->may_have_refused_rdma() && connection->flushed && !connection->had_error &&
      !device_.is_iwarp() &&
      (transport_.paths.find(connection->route) == nullptr || is_up(ring.device()))) {
    connection->target->note_violation(connection->hello.recv_qpn);
  }
  ring.stop_requests();
  if (connection->raw) attempt([&] { await_recall(*connection); });
  if (ring.srq() != nullptr && ring.qp() != nullptr) {
    // From here on it takes no more of the SRQ's frames.
    manager.unlocked([&] { device_.move_to(ring.qp(), IBV_QPS_ERR); });
    attempt(drain);
    if (connection->has_opened || !connection->active) {
      ring.srq()->note_departure((connection->peer_flags & wire::FrameHeader::kDrained) != 0);
    }
  }
  manager.unlocked([&, qp = ring.release_qp()]() mutable {
    if (connection->rejection) connection->id.reject(wire::bytes_of(*connection->rejection));
    if (qp && device_.is_iwarp()) connection->id.disconnect();
    connection->id = {};
    qp.reset();
  });
  attempt(drain);
  attempt([&] { transport_.raw_receiver.end(*connection); });
  attempt([&] { transport_.rx_flows.on_channel_lost(*connection); });
  transport_.tx_flows.on_channel_lost(*connection);
  if (connection->qp_num != 0) {
    engine_.counters().connections.subtract();
    quota.count_qp(-1);
    const auto found = on_srqs_.find(connection->qp_num);
    if (found != on_srqs_.end() && found->second == connection) on_srqs_.erase(found);
  }
  if (ring.slab() != nullptr) frames.detach(*connection);
  if (connection->cq) {
    engine_.internal_cqs()[*connection->cq].room += cq_entries(*connection);
    engine_.review_internal_cqs();
  }
  if (connection->has_slot) quota.give_back();
  connections_[connection->ring.index].reset();
  // The pass sends what is now due, and gives the slot away.
  transport_.housekeeping.request();
}

}  // namespace verbshim
