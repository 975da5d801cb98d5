// The active side of making a connection.
#include <algorithm>

#include "emul/log.h"
#include "emul/pool/grh.h"
#include "emul/pool/pool.h"

namespace verbshim {
namespace {

using namespace std::chrono_literals;
using wire::Verdict;

// The kernel waits over four seconds before it repeats a lost request, so the pool asks again
// itself.
constexpr Clock::duration kLeastPatience = 250ms;
constexpr Clock::duration kMostPatience = 4s;
constexpr auto kRetryWhenBusy = 10ms;
constexpr auto kRetryAfterFault = 100ms;
constexpr uint8_t kMostSilences = 4;
constexpr Clock::duration kSlowestHandshake = 1s;
constexpr int kNoListener = 8;  // InfiniBand's "invalid service ID".
constexpr int kLaneEntries = 16384;

template <typename Unit, typename Integer>
Integer saturated(Clock::duration span) {
  return static_cast<Integer>(std::clamp<int64_t>(std::chrono::duration_cast<Unit>(span).count(), 0,
                                                  std::numeric_limits<Integer>::max()));
}

}  // namespace

Connection& Pool::new_connection() {
  auto gap = std::find(connections_.begin(), connections_.end(), nullptr);
  if (gap == connections_.end()) gap = connections_.emplace(gap);
  *gap = std::make_unique<Connection>(host_.device, gap - connections_.begin(), depth_);
  return **gap;
}

// A fresh queue pair each time: the kernel rejects a number that it saw a moment ago.
void Pool::equip(Connection& connection, ibv_pd* pd, uint32_t max_sge) {
  const auto needed = static_cast<int>(connection.completions());
  const auto roomy = [&](const Lane& lane) { return lane.room >= needed; };
  connection.lane = std::ranges::find_if(lanes_, roomy) - lanes_.begin();
  if (connection.lane == lanes_.size()) {
    const int size = std::min(kLaneEntries, host_.device.limits().max_cqe);
    add_lane(create_lane(size), size);
    has_more_lanes_ = true;
    review_chores();
  }
  connection.create_qp(pd, lanes_[connection.lane].cq.get(), max_sge);
  lanes_[connection.lane].room -= needed;
  counters_.pinned_bytes.add(connection.pinned());
  counters_.connections.add();
  connection.grh = incoming_grh(host_.device, connection.route, connection.id.get()->port_num);
  connection.start_receiving();
}

// The caller has taken a place in the pool.
void Pool::start_attempt(Flow& flow, Time now) {
  Connection* made = nullptr;
  try {
    made = &new_connection();
  } catch (const std::exception&) {
    quota_->give_back(*this);
    throw;
  }
  Connection& connection = *made;
  connection.state = Connection::State::resolving;
  connection.active = connection.counted = true;
  connection.direct = flow.needs_direct();
  connection.owner = connection.direct ? &flow.sender : nullptr;
  connection.route = flow.destination.route;
  connection.peer_pool = flow.peer.pool;
  connection.founder = &flow;
  connection.since = now;
  connection.due = now + kMostPatience;
  due_at(connection.due);
  List<Flow, Queued>::remove(flow);
  flow.state = Flow::State::connecting;
  flow.connection = &connection;
  flow.deadline = std::min(flow.deadline, now + host_.options.rd_timeout);
  due_at(flow.deadline);
  try {
    connection.id = CmId(*cm_, host_.device, &connection);
    if (const uint8_t traffic_class = flow.destination.attr.grh.traffic_class) {
      connection.id.set_traffic_class(traffic_class);
    }
    connection.id.resolve_address(
        connection.route,
        port_for(host_.options.pool_ports, flow.key.number, flow.peer.port_choice));
  } catch (const std::exception& error) {
    on_fault(connection, error.what(), now);
  }
}

void Pool::on_cm_event(const CmEvent& event, Time now) {
  if (event.type == RDMA_CM_EVENT_CONNECT_REQUEST) return on_request(event, now);
  auto* connection = static_cast<Connection*>(event.owner);
  if (connection == nullptr || connection->state == Connection::State::broken) return;
  const bool attempting = connection->founder != nullptr;
  try {
    switch (event.type) {
      case RDMA_CM_EVENT_ADDR_RESOLVED:
        if (!connection->id.is_on(host_.device)) fail(ENODEV);
        return connection->id.resolve_route();
      case RDMA_CM_EVENT_ROUTE_RESOLVED:
        return send_request(*connection, now);
      case RDMA_CM_EVENT_CONNECT_RESPONSE:
      case RDMA_CM_EVENT_ESTABLISHED:
        if (attempting) on_accepted(*connection, event, now);
        return;
      case RDMA_CM_EVENT_ADDR_CHANGE:
      case RDMA_CM_EVENT_TIMEWAIT_EXIT:
        return;
      default:
        if (attempting) return on_rejected(*connection, event, now);
        return break_connection(*connection, nullptr);
    }
  } catch (const std::exception& error) {
    // Soft-iWARP makes its TCP connection inside the call, and so has no event for this.
    if (attempting && host_.device.is_iwarp() && errno_of(error) == ECONNREFUSED) {
      return on_absent(abandon_attempt(*connection), false);
    }
    on_fault(*connection, error.what(), now);
  }
}

void Pool::on_fault(Connection& connection, const char* what, Time now) {
  log(LogLevel::info, "%s: cannot connect with %s: %s", host_.device.name(),
      connection.route.remote.text().c_str(), what);
  if (connection.founder == nullptr) return break_connection(connection, nullptr);
  abandon_attempt(connection).not_before = now + jitter(kRetryAfterFault);
}

void Pool::send_request(Connection& connection, Time now) {
  const Flow& flow = *connection.founder;
  const Sender& sender = flow.sender;
  equip(connection, connection.direct ? sender.pd : pd_.get(), sender.queue.max_sge());
  const Clock::duration patience =
      std::min(std::max(kLeastPatience, 4 * handshake_time_) * (1 << flow.silences), kMostPatience);
  const Request* first = flow.unsent.front();
  connection.just_asked = first != nullptr && (first->traits & Request::kOperation) != 0;
  connection.hello = {.service = sender.service,
                      .direct = static_cast<uint8_t>(connection.direct),
                      .pool = id_,
                      .known_pool = flow.peer.pool,
                      .source_incarnation = sender.incarnation,
                      .source = sender.number,
                      .target = flow.key.number,
                      .via = sender.via,
                      .waited_ms = saturated<std::chrono::milliseconds, uint32_t>(now - flow.since),
                      .qkey = first != nullptr ? first->record.qkey : 0,
                      .patience_ms = saturated<std::chrono::milliseconds, uint16_t>(patience),
                      .depth = depth_};
  connection.id.connect(
      {connection.qp()->qp_num, most_reads(), most_reads(), wire::bytes_of(connection.hello)});
  connection.state = Connection::State::requested;
  connection.since = Clock::now();
  connection.due = connection.since + patience;
}

uint8_t Pool::most_reads() const {
  constexpr int kMost = 16;
  const ibv_device_attr& limits = host_.device.limits();
  return static_cast<uint8_t>(std::min({kMost, limits.max_qp_rd_atom, limits.max_qp_init_rd_atom}));
}

// Returns false if the one who answered is not the one that the flow's messages were meant for.
bool Pool::recognise(Flow& flow, const wire::Answer& answer) {
  Peer& peer = flow.peer;
  flow.absent_ports = flow.silences = 0;
  if (peer.incarnation != 0 && peer.incarnation != answer.incarnation) {
    give_up(flow, "another queue pair has its number now");
    return false;
  }
  peer.incarnation = answer.incarnation;
  peer.pool = answer.pool;
  peer.speaks_rd = true;
  flow.failed = false;
  return true;
}

void Pool::on_accepted(Connection& connection, const CmEvent& event, Time now) {
  const auto answer = wire::parse<wire::Answer>(event.data());
  if (!answer || answer->version != wire::kVersion || answer->verdict != Verdict::ok ||
      answer->depth < wire::kLeastDepth || answer->depth > wire::kMostDepth) {
    return on_absent(abandon_attempt(connection), false);
  }
  Flow& flow = *connection.founder;
  if (!recognise(flow, *answer)) return;
  connection.peer_pool = answer->pool;
  connection.access = answer->access;
  connection.start_sending(answer->depth, std::min(most_reads(), event.peer_responder_resources),
                           most_reads());
  if (!host_.device.is_iwarp()) connection.id.establish();
  handshake_time_ += (now - connection.since - handshake_time_) / 4;
  connection.founder = nullptr;
  // The peer waits for this greeting, with which the first messages travel.
  connection.must_send = true;
  mark_open(connection, now);
  bind(flow, connection);
  transmit();
}

void Pool::mark_open(Connection& connection, Time now) {
  connection.state = Connection::State::open;
  connection.since = connection.last_heard = connection.last_carried = now;
  connection.due = kNever;
  counters_.connects.add();
  note_live_host(connection.route.remote, now);
  busy_.push_back(connection);
  call_background();
  log(LogLevel::info, "%s: connected to %s over RC queue pair %u%s", host_.device.name(),
      connection.route.remote.text().c_str(), connection.qp()->qp_num,
      connection.direct ? ", for one flow" : "");
}

void Pool::on_rejected(Connection& connection, const CmEvent& event, Time now) {
  const auto answer = wire::parse<wire::Answer>(event.data());
  Flow& flow = abandon_attempt(connection);
  if (!answer) {
    const bool nobody_listens = host_.device.is_iwarp() ? event.status == -ECONNREFUSED
                                                        : event.type == RDMA_CM_EVENT_REJECTED &&
                                                              event.status == kNoListener;
    if (nobody_listens) return on_absent(flow, false);
    return on_silence(flow, now);
  }
  switch (answer->verdict) {
    case Verdict::gone:
      // With an incarnation, the listener had the endpoint, and it takes nothing any more.
      if (answer->incarnation != 0) flow.peer.speaks_rd = true;
      return on_absent(flow, answer->incarnation != 0);
    case Verdict::invalid:
      return fail_flow(flow, IBV_WC_REM_INV_REQ_ERR);
    case Verdict::denied:
      return give_up(flow, "its pool_allow does not admit this address");
    case Verdict::bad_version:
      return give_up(flow, "it speaks no version of the protocol that this release does");
    case Verdict::joined:
    case Verdict::busy:
    case Verdict::not_ready:
      break;
    default:
      return on_silence(flow, now);
  }
  if (!recognise(flow, *answer)) return;
  flow.deadline = kNever;
  if (answer->verdict == Verdict::not_ready) {
    stall(flow, answer->verdict, 0);
  } else {
    flow.not_before = now + jitter(kRetryWhenBusy + handshake_time_);
  }
}

void Pool::try_next_port(Flow& flow) {
  const uint8_t choices = port_choices(flow.sender.service);
  do {
    flow.peer.port_choice = (flow.peer.port_choice + 1) % choices;
  } while ((flow.absent_ports >> flow.peer.port_choice & 1) != 0);
}

void Pool::on_absent(Flow& flow, bool everywhere) {
  flow.absent_ports |= 1 << flow.peer.port_choice;
  if (!everywhere && std::popcount(flow.absent_ports) < port_choices(flow.sender.service)) {
    return try_next_port(flow);
  }
  if (!everywhere && wire::absent(flow.sender.service) == Verdict::invalid) {
    return fail_flow(flow, IBV_WC_REM_INV_REQ_ERR);
  }
  give_up(flow, "nothing there listens for its number");
}

void Pool::on_silence(Flow& flow, Time now) {
  flow.silences = std::min<uint8_t>(flow.silences + 1, kMostSilences);
  flow.not_before = now + jitter(kRetryWhenBusy * (1 << flow.silences));
  // The peer may only be slow, and asking again too soon would slow it further.
  handshake_time_ =
      std::clamp<Clock::duration>(2 * handshake_time_, kLeastPatience / 4, kSlowestHandshake);
  // A dead host must not stay at the head of the queue.
  flow.since = now;
  List<Flow, Queued>::remove(flow);
  waiting_.push_back(flow);
  // On iWARP the port may belong to some TCP service that will never answer.
  if (host_.device.is_iwarp() && flow.silences > 1) try_next_port(flow);
}

// A flow to a live host does not time out while it queues for a place, until it has had its tries.
void Pool::note_live_host(const Ip& address, Time now) {
  for (Flow& flow : waiting_) {
    if (flow.key.address == address && flow.silences < kMostSilences && flow.not_before <= now) {
      flow.deadline = std::max(flow.deadline, now + host_.options.rd_timeout / 2);
    }
  }
}

void Pool::give_up(Flow& flow, const char* why) {
  Sender& sender = flow.sender;
  const bool multicast = flow.key.address.is_multicast();
  if (sender.plain_qp != nullptr && (multicast || (sender.falls_back && !flow.peer.speaks_rd))) {
    if (flow.connection != nullptr) abandon_attempt(*flow.connection);
    return go_plain(flow);
  }
  // The completion says that it failed; the first message says why.
  log(std::exchange(warned_of_peer_, true) ? LogLevel::info : LogLevel::warn,
      "%s: cannot reach %u at %s: %s", host_.device.name(), flow.key.number,
      flow.key.address.text().c_str(), why);
  fail_flow(flow, IBV_WC_RETRY_EXC_ERR);
  flow.failed = flow.used = true;
  flow.peer.incarnation = flow.peer.pool = 0;
  flow.peer.port_choice = 0;
}

// The flow goes back to its place among those that wait.
Flow& Pool::abandon_attempt(Connection& connection) {
  Flow& flow = *connection.founder;
  unbind(flow);
  break_connection(connection, nullptr);
  flow.state = Flow::State::waiting;
  auto later = waiting_.begin();
  while (later != waiting_.end() && (*later).since <= flow.since) ++later;
  waiting_.insert(later, flow);
  return flow;
}

}  // namespace verbshim
