// Who gets a place in the pool, and who gives one up.
//
// Local flows and peers' requests are served in one order, oldest first. Open connections always
// drain, an attempt never waits for ever, and the oldest request may displace a younger attempt,
// so full pools cannot wait for each other in a circle.
#include <algorithm>

#include "emul/pool/pool.h"

namespace verbshim {
namespace {

using namespace std::chrono_literals;

// A connection that is in use keeps its place for a turn, long against the cost of making it.
constexpr Clock::duration kLeastTurn = 20ms;
constexpr int kHandshakesInATurn = 4;
constexpr auto kQuietBeforeIdle = 4ms;
constexpr auto kRecheck = 5ms;
// Half as long as a receiver remembers what it has had.
constexpr auto kMostDoubt = 15min;

bool has_local_work(const Connection& connection) {
  return !connection.landings.empty() ||
         std::ranges::any_of(connection.channels, [](const Flow* flow) {
           return flow != nullptr && flow->has_work() && !flow->paused;
         });
}

}  // namespace

void Pool::bind(Flow& flow, Connection& connection) {
  List<Flow, Queued>::remove(flow);
  flow.connection = nullptr;
  flow.state = Flow::State::idle;
  if (flow.doubt_since != kNever && Clock::now() - flow.doubt_since > kMostDoubt) {
    return fail_flow(flow, IBV_WC_RETRY_EXC_ERR);
  }
  connection.channels.push_back(&flow);
  flow.channel = static_cast<uint16_t>(connection.channels.size() - 1);
  flow.connection = &connection;
  flow.state = Flow::State::open;
  flow.needs_open = true;
  flow.paused = flow.resumable = false;
  // What has waited is worth full frames.
  connection.backlog += wire::kMostCopied;
  schedule(flow);
}

void Pool::unbind(Flow& flow) {
  Connection& connection = *std::exchange(flow.connection, nullptr);
  if (connection.founder == &flow) {
    connection.founder = nullptr;
  } else {
    connection.channels[flow.channel] = nullptr;
    if (connection.closing()) busy_.push_back(connection);
  }
  List<Flow, Queued>::remove(flow);
  flow.state = Flow::State::idle;
}

void Pool::wait_for_connection(Flow& flow) {
  flow.state = Flow::State::waiting;
  flow.since = Clock::now();
  waiting_.push_back(flow);
  call_background();
}

// Prefers one that is open to one that is being made.
Connection* Pool::shared_with(uint64_t pool, const Route& route) {
  Connection* coming = nullptr;
  for (const auto& connection : connections_) {
    if (!connection || connection->direct || connection->peer_pool != pool ||
        connection->closing() || connection->state == Connection::State::broken ||
        connection->channels.size() == wire::kMostChannels ||
        connection->route.remote != route.remote || connection->route.local != route.local) {
      continue;
    }
    if (connection->is_open()) return connection.get();
    coming = connection.get();
  }
  return coming;
}

bool Pool::try_to_join(Flow& flow) {
  if (flow.peer.incarnation == 0 || flow.needs_direct()) return false;
  Connection* connection = shared_with(flow.peer.pool, flow.destination.route);
  if (connection == nullptr || !connection->is_open()) return false;
  connection->channels.reserve(std::bit_ceil(connection->channels.size() + 1));
  bind(flow, *connection);
  return true;
}

bool Pool::take_place(const Connection* request) {
  // A process that talks to itself needs both ends at once.
  const bool from_self = request != nullptr && quota_->is_held_by(request->peer_pool);
  return quota_->take(*this, std::max(host_.options.pool_size, from_self ? 2U : 1U));
}

void Pool::grant_places(Time now) {
  // Attempts leave room for peers' requests, and those at silent hosts leave room for the others.
  const uint32_t size = host_.options.pool_size;
  std::array<uint32_t, 2> attempts_left{std::max(size / 2, 1U), std::max(size / 4, 1U)};
  std::vector<Connection*> requests;
  for (const auto& connection : connections_) {
    if (!connection) continue;
    if (connection->state == Connection::State::held) requests.push_back(connection.get());
    if (const Flow* founder = connection->founder) {
      uint32_t& left = attempts_left[founder->silences != 0 ? 1 : 0];
      left -= std::min(left, 1U);
    }
  }
  std::ranges::sort(requests, std::ranges::greater(), &Connection::since);

  uint32_t wanted = 0;
  const Connection* oldest_unserved = nullptr;
  const auto serve_requests_before = [&](Time time) {
    for (; !requests.empty() && requests.back()->since <= time; requests.pop_back()) {
      Connection& request = *requests.back();
      if (wanted == 0 && take_place(&request)) {
        accept(request, now);
        continue;
      }
      ++wanted;
      if (oldest_unserved == nullptr) oldest_unserved = &request;
    }
  };

  // Serving one may move others, so the walk is over a copy. Only watch_flow() frees a flow.
  std::vector<Flow*> flows;
  for (Flow& flow : waiting_) flows.push_back(&flow);
  for (Flow* flow : flows) {
    serve_requests_before(flow->since);
    if (flow->state != Flow::State::waiting || (flow->stalls == 0 && try_to_join(*flow))) continue;
    if (flow->not_before > now) {
      due_at(flow->not_before);
      continue;
    }
    if (try_to_join(*flow)) continue;
    const bool one_is_coming = flow->peer.incarnation != 0 && !flow->needs_direct() &&
                               shared_with(flow->peer.pool, flow->destination.route) != nullptr;
    uint32_t& left = attempts_left[flow->silences != 0 ? 1 : 0];
    if (one_is_coming || left == 0) continue;
    --left;
    if (wanted == 0 && take_place(nullptr)) {
      start_attempt(*flow, now);
    } else {
      ++wanted;
    }
  }
  serve_requests_before(kNever);

  if (wanted != 0) {
    due_at(now + kRecheck);
    quota_->ask_others(*this, wanted, now.time_since_epoch() / kLeastTurn);
  }
  if (asked_for_room_.exchange(false)) wanted = std::max(wanted, 1U);
  if (wanted != 0) make_room(wanted, oldest_unserved, now);
}

void Pool::make_room(uint32_t wanted, const Connection* oldest_request, Time now) {
  const Clock::duration turn = std::max(kLeastTurn, kHandshakesInATurn * handshake_time_);
  std::vector<Connection*> candidates;
  Connection* youngest_attempt = nullptr;
  bool any_will_leave = false;
  for (const auto& owned : connections_) {
    Connection* connection = owned.get();
    if (connection == nullptr || !connection->counted) continue;
    if (connection->founder != nullptr) {
      if (youngest_attempt == nullptr ||
          connection->founder->since > youngest_attempt->founder->since) {
        youngest_attempt = connection;
      }
      continue;
    }
    any_will_leave = true;
    if (connection->closing() || connection->state == Connection::State::broken) {
      wanted -= std::min(wanted, 1U);
    } else if (connection->is_open()) {
      // The passive end of a direct connection does not see the RDMA that it carries.
      const bool idle = connection->target == nullptr && !has_local_work(*connection) &&
                        now - connection->last_carried >= kQuietBeforeIdle;
      if (idle || now - connection->since >= turn) candidates.push_back(connection);
    }
  }
  std::ranges::sort(candidates, {}, [](const Connection* connection) {
    return std::pair(connection->last_carried, connection->since);
  });
  for (Connection* connection :
       std::span(candidates).first(std::min<size_t>(wanted, candidates.size()))) {
    counters_.evictions.add();
    begin_closing(*connection);
  }
  if (!any_will_leave && oldest_request != nullptr && youngest_attempt != nullptr &&
      youngest_attempt->founder->since > oldest_request->since) {
    abandon_attempt(*youngest_attempt);
  }
}

void Pool::begin_closing(Connection& connection) {
  if (connection.closing()) return;
  connection.flags |= wire::FrameHeader::kClosing;
  busy_.push_back(connection);
  call_background();
}

}  // namespace verbshim
