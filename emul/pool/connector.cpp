#include "emul/pool/connector.h"

#include "emul/cm/infiniband.h"

namespace verbshim {
namespace {

// The kernel repeats a lost request only after four seconds, so the pool asks again itself.
constexpr Clock::duration kMinAnswerTimeout = 250ms;
constexpr Clock::duration kMaxAnswerTimeout = 4s;
constexpr auto kRetryWhenBusy = 10ms;
constexpr Clock::duration kSlowestHandshake = 1s;
// On the first path one silence may only be a busy peer.
constexpr uint8_t kSilencesOfADeadPath = 2;
constexpr Clock::duration kMinResolveTimeout = 750ms;
constexpr int kNoListener = 8;  // InfiniBand's "invalid service ID".

template <typename Integer>
Integer in_milliseconds(Clock::duration span) {
  return static_cast<Integer>(
      std::clamp<int64_t>(span / 1ms, 0, std::numeric_limits<Integer>::max()));
}

void try_next_port(TxFlow& flow) {
  do {
    flow.peer.port_choice = (flow.peer.port_choice + 1) % port_choices(flow.sender.service);
  } while ((flow.absent_ports >> flow.peer.port_choice & 1) != 0);
}

}  // namespace

Clock::duration Connector::answer_timeout(const TxFlow& flow) const {
  return std::min(std::max(kMinAnswerTimeout, 4 * handshake_time_) * (1 << flow.silences_on_path),
                  kMaxAnswerTimeout);
}

Connection& Connector::add_attempt(const TxFlow& flow, const RailPath& path, bool direct,
                                   Time now) {
  bool has_slot = true;
  const ScopeExit on_failure([&] {
    if (has_slot) cache_.quota.give_back();
  });
  Connection& connection = cache_.add(path.rail);
  connection.has_slot = std::exchange(has_slot, false);
  connection.enter(Connection::State::connecting);
  connection.active = true;
  connection.direct = direct;
  connection.owner = connection.direct ? &flow.sender : nullptr;
  connection.route = flow.path().route;
  connection.path = path;
  connection.peer_pool = flow.peer.pool;
  connection.since = now;
  // With another path to try, the search for a neighbour that does not answer is cut short.
  connection.deadline = now + (transport_.paths.find(connection.route) != nullptr
                                   ? std::max(kMinResolveTimeout, answer_timeout(flow))
                                   : kMaxAnswerTimeout);
  transport_.housekeeping.schedule(connection.deadline);
  return connection;
}

void Connector::start_raw(TxFlow& flow, CmChannel& channel, Time now) {
  Connection& connection = add_attempt(flow, {0, flow.path().route}, true, now);
  connection.raw = true;
  connection.mover = &flow;
  flow.next_channel = &connection;
  resolve(connection, flow, channel);
}

void Connector::start(TxFlow& flow, CmChannel& channel, Time now) {
  Connection& connection =
      add_attempt(flow, transport_.paths.path_for(flow), flow.needs_direct(), now);
  connection.initiator = &flow;
  List<TxFlow, Queued>::remove(flow);
  flow.channel = &connection;
  flow.enter(TxFlow::State::connecting);
  flow.deadline = std::min(flow.deadline, now + ctx_.options.rd_timeout);
  transport_.housekeeping.schedule(flow.deadline);
  resolve(connection, flow, channel);
}

void Connector::resolve(Connection& connection, const TxFlow& flow, CmChannel& channel) {
  const uint8_t traffic_class = flow.path().attr.grh.traffic_class;
  const uint16_t port = port_for(ctx_.options.pool_ports, flow.key.number, flow.peer.port_choice);
  cache_.post(connection.key, [this, &channel, traffic_class, port](Connection& made) {
    if (!made.raw && made.initiator->path().lacks_gid) return find_gid(made, port);
    cache_.sleep_in(made, [&] {
      made.id = CmId(channel, ctx_.device, made.key);
      if (traffic_class != 0) made.id.set_traffic_class(traffic_class);
      made.id.resolve_address(made.path.route, port);
    });
  });
}

// The attempt ends here, since with the GID the flow may find a connection that is open already.
void Connector::find_gid(Connection& connection, uint16_t port) {
  GidLookup lookup{};
  cache_.sleep_in(connection, [&, path = connection.initiator->path()] {
    lookup = look_up_gid(ctx_.device, path, port);
  });
  if (lookup.result == GidLookup::Result::no_answer) return on_silence(connection);
  if (lookup.result == GidLookup::Result::nobody_listens) return on_absent(connection, false);
  Path& path = flows_.abandon_attempt(connection).paths.front();
  path.route.remote = lookup.gid;
  path.lacks_gid = false;
}

void Connector::on_event(Connection& connection, const CmEvent& event) {
  const bool is_attempt = connection.initiator != nullptr;
  switch (event.type) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
      if (!connection.id.is_on(connection.ring.device())) fail(ENODEV);
      return cache_.sleep_in(connection, [&] { connection.id.resolve_route(); });
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
      return send_request(connection);
    case RDMA_CM_EVENT_CONNECT_RESPONSE:
    case RDMA_CM_EVENT_ESTABLISHED:
      if (is_attempt) on_accepted(connection, event);
      if (connection.mover != nullptr && !connection.is_open()) on_raw_accepted(connection, event);
      return;
    case RDMA_CM_EVENT_ADDR_CHANGE:
    case RDMA_CM_EVENT_TIMEWAIT_EXIT:
      return;
    case RDMA_CM_EVENT_DEVICE_REMOVAL:
      connection.is_unreachable = true;
      return is_attempt ? on_silence(connection) : connection.fail("the device is being removed");
    default:
      return is_attempt ? on_rejected(connection, event) : connection.fail(nullptr);
  }
}

void Connector::send_request(Connection& connection) try {
  const TxFlow& flow = *(connection.raw ? connection.mover : connection.initiator);
  connection.deadline = connection.since + kMaxAnswerTimeout;
  cache_.create_qp(connection, flow.sender.pd, flow.sender.queue.max_sge());
  // Nothing waits for a raw connection.
  const Clock::duration timeout = connection.raw ? kMaxAnswerTimeout : answer_timeout(flow);
  connection.made_for_rdma =
      !flow.unsent.empty() && (flow.unsent.front().traits & SendWqe::kRdma) != 0;
  connection.rdma_qkey = flow.unsent.empty() ? 0 : flow.unsent.front().record.qkey;
  if (connection.raw) connection.rdma_qkey = flow.raw_qkey;
  connection.hello = {.service = flow.sender.service,
                      .direct = connection.raw ? wire::Hello::kRawConnection
                                               : static_cast<uint8_t>(connection.direct),
                      .pool = cache_.pool_id,
                      .known_pool = flow.peer.pool,
                      .source_incarnation = flow.sender.incarnation,
                      .source = flow.sender.number,
                      .target = flow.key.number,
                      .recv_qpn = flow.sender.recv_qpn,
                      .waited_ms = in_milliseconds<uint32_t>(Clock::now() - flow.since),
                      .qkey = connection.rdma_qkey,
                      .timeout_ms = in_milliseconds<uint16_t>(timeout),
                      .depth = wire::kMinDepth,
                      .features = connection.usable_features()};
  const PeerHost* host = transport_.paths.find(connection.route);
  if (host != nullptr && host->takes_rerouted && connection.is_rerouted()) {
    connection.hello.features |= wire::Hello::kRerouted;
    connection.hello.known_pool =
        PathTable::token_of(connection.route) + (flow.peer.pool != 0 ? 1 : 0);
  }
  // Soft-iWARP's call sleeps for as long as the path is dead.
  if (host != nullptr) {
    connection.deadline = Clock::now() + std::max(kMinResolveTimeout, timeout);
    transport_.housekeeping.request();
  }
  const CmParameters offer{connection.qp_num, connection.max_reads(), connection.max_reads(),
                           wire::bytes_of(connection.hello)};
  cache_.sleep_in(connection, [&] { connection.id.connect(offer); });
  if (connection.initiator != nullptr) connection.initiator->local_error = 0;
  connection.since = Clock::now();
  connection.deadline = connection.since + timeout;
  transport_.housekeeping.request();
} catch (const std::exception& error) {
  // Soft-iWARP makes its TCP connection inside the call, and so has no event for this.
  if (connection.is_broken() || !ctx_.device.is_iwarp() || errno_of(error) != ECONNREFUSED) throw;
  on_absent(connection, false);
}

// Returns false if the one who answered is not the one that the flow's messages were meant for.
bool Connector::recognise(TxFlow& flow, const wire::Answer& answer) {
  Peer& peer = flow.peer;
  flow.absent_ports = flow.silences = flow.silences_on_path = 0;
  if (peer.incarnation != 0 && peer.incarnation != answer.incarnation) {
    flows_.give_up(flow, "another queue pair has its number now");
    return false;
  }
  peer.incarnation = answer.incarnation;
  peer.pool = answer.pool;
  peer.speaks_rd = true;
  flow.failed = false;
  return true;
}

void Connector::on_accepted(Connection& connection, const CmEvent& event) {
  const auto answer = wire::parse<wire::Answer>(event.data());
  if (!answer || answer->version < wire::kMinVersion || answer->version > wire::kMaxVersion ||
      answer->status != wire::Status::ok || answer->depth < wire::kMinDepth ||
      answer->depth > wire::kMaxDepth) {
    return on_absent(connection, false);
  }
  if (!recognise(*connection.initiator, *answer)) return;
  connection.version = answer->version;
  if (answer->version >= 2) connection.features = answer->features & connection.usable_features();
  if (connection.direct && connection.path.route.remote != connection.route.remote)
    connection.remote_keys = std::make_unique<RemoteKeys>();
  connection.peer_pool = answer->pool;
  connection.access = answer->access;
  connection.deadline = Clock::now() + kMaxAnswerTimeout;
  handshake_time_ += (Clock::now() - connection.since - handshake_time_) / 4;
  cache_.move_to_rts(connection, answer->depth,
                     std::min(connection.max_reads(), event.peer_responder_resources),
                     connection.max_reads());
  TxFlow& flow = *connection.initiator;
  connection.tx_streams.reserve(1);
  flows_.detach(flow);
  // The peer waits for this first frame, with which the first messages travel.
  connection.must_send = true;
  cache_.mark_open(connection);
  flows_.attach(flow, connection);
  transport_.transmit();
}

void Connector::on_raw_accepted(Connection& connection, const CmEvent& event) {
  const auto answer = wire::parse<wire::Answer>(event.data());
  if (!answer || answer->status != wire::Status::ok || answer->pool != connection.peer_pool ||
      (answer->features & wire::kRaw) == 0) {
    return connection.fail(nullptr);
  }
  connection.version = answer->version;
  connection.tx_streams.reserve(1);
  cache_.move_to_rts(connection, answer->depth, 0, 0);
  cache_.mark_open(connection);
  flows_.try_to_move(*connection.mover);
  transport_.transmit();
}

void Connector::on_rejected(Connection& connection, const CmEvent& event) {
  const auto answer = wire::parse<wire::Answer>(event.data());
  if (!answer) {
    const bool nobody_listens = ctx_.device.is_iwarp() ? event.status == -ECONNREFUSED
                                                       : event.type == RDMA_CM_EVENT_REJECTED &&
                                                             event.status == kNoListener;
    return nobody_listens ? on_absent(connection, false) : on_silence(connection);
  }
  TxFlow& flow = *connection.initiator;
  switch (answer->status) {
    case wire::Status::gone:
      // With an incarnation, the listener had the endpoint, and it takes nothing any more.
      if (answer->incarnation != 0) flow.peer.speaks_rd = true;
      return on_absent(connection, answer->incarnation != 0);
    case wire::Status::invalid:
      return flows_.fail(flow, IBV_WC_REM_INV_REQ_ERR);
    case wire::Status::denied:
      if (connection.is_rerouted()) return on_silence(connection);
      return flows_.give_up(flow, "its pool_allow does not admit this address");
    case wire::Status::bad_version:
      return flows_.give_up(flow, "it speaks no version of the protocol that this release does");
    case wire::Status::joined:
    case wire::Status::busy:
    case wire::Status::not_ready:
      break;
    default:
      return on_silence(connection);
  }
  if (!recognise(flows_.abandon_attempt(connection), *answer)) return;
  flow.deadline = kNever;
  flow.retry_at = Clock::now() + transport_.housekeeping.jitter(kRetryWhenBusy + handshake_time_);
  if (answer->status == wire::Status::not_ready) flows_.stall(flow, answer->status, 0);
}

void Connector::on_absent(Connection& connection, bool on_every_port) {
  TxFlow& flow = flows_.abandon_attempt(connection);
  flow.absent_ports |= 1 << flow.peer.port_choice;
  if (!on_every_port && std::popcount(flow.absent_ports) < port_choices(flow.sender.service))
    return try_next_port(flow);
  // The peer may be alive, and only not be using this standby.
  if (!on_every_port && connection.is_rerouted()) {
    flow.absent_ports = 0;
    return retry(flow, connection, true);
  }
  if (!on_every_port && flow.sender.service == wire::Service::xrc) {
    log(LogLevel::warn,
        "%s: cannot reach XRC SRQ %u at %s: nothing there listens for its number: there is no such "
        "SRQ, it is not verbshim's, or its pool_ports differs",
        ctx_.device.name(), flow.key.number, flow.key.address.text().c_str());
    return flows_.fail(flow, IBV_WC_REM_INV_REQ_ERR);
  }
  flows_.give_up(flow,
                 "nothing there listens for its number: its queue pair has gone, it runs without "
                 "verbshim or with rd = off, or its pool_ports differs");
}

void Connector::on_silence(Connection& connection) {
  TxFlow& flow = flows_.abandon_attempt(connection);
  const bool was_never_sent = connection.qp_num == 0;
  retry(flow, connection,
        was_never_sent || connection.is_unreachable || connection.is_rerouted() ||
            flow.silences_on_path + 1 >= kSilencesOfADeadPath);
}

void Connector::retry(TxFlow& flow, const Connection& failed, bool path_is_dead) {
  flow.silences = std::min<uint8_t>(flow.silences + 1, TxFlow::kMaxSilences);
  flow.silences_on_path = std::min<uint8_t>(flow.silences_on_path + 1, TxFlow::kMaxSilences);
  flow.retry_at =
      Clock::now() + transport_.housekeeping.jitter(kRetryWhenBusy * (1 << flow.silences));
  // A dead host must not stay at the head of the queue.
  flows_.wait_for_channel(flow);
  if (path_is_dead && flows_.avoid_path(flow, failed.path)) return;
  // The peer may only be slow, and asking again too soon would slow it further.
  handshake_time_ =
      std::clamp<Clock::duration>(2 * handshake_time_, kMinAnswerTimeout / 4, kSlowestHandshake);
  // On iWARP the port may belong to some TCP service that will never answer.
  if (ctx_.device.is_iwarp() && flow.silences > 1 && !failed.is_rerouted()) try_next_port(flow);
}

}  // namespace verbshim
