// Timers, and the end of connections.
#include <algorithm>

#include "emul/log.h"
#include "emul/pool/pool.h"

namespace verbshim {
namespace {

using namespace std::chrono_literals;
using State = Connection::State;

// How long a broken connection waits for the device to say how its RDMA ended.
constexpr auto kLastWords = 500ms;
// A shared connection that is cut loses nothing, so a silent peer holds up an eviction only
// briefly.
constexpr Clock::duration kSilenceWhileClosing = 2s;
constexpr Clock::duration kLongestLook = 1s;
// Frames queue behind payloads, so silence means less while one is under way.
constexpr uint32_t kSlowestBytesPerSecond = 1 << 20;

Clock::duration time_for_payloads(Connection& connection) {
  uint64_t bytes = 0;
  for (uint32_t i = 0; i < connection.landings.size(); ++i) bytes += connection.landings[i].length;
  const Flow* flow =
      connection.direct && !connection.channels.empty() ? connection.channels.front() : nullptr;
  if (flow != nullptr) {
    for (const RequestFifo* requests : {&flow->messages, &flow->operations}) {
      for (const Request* request = requests->front(); request != nullptr;
           request = request->next) {
        bytes += request->record.length;
      }
    }
  }
  return std::chrono::seconds(bytes / kSlowestBytesPerSecond);
}

// Only the completions of a passive connection tell whether it failed for that reason.
bool may_have_refused_rdma(const Connection& connection) {
  return connection.target != nullptr && connection.qp() != nullptr && !connection.flushed &&
         !connection.failed;
}

// On irdma a peer's disconnect can overtake the flushes of the failure that caused it.
Clock::duration time_for_flushes(const Device& device, const Connection& connection) {
  ibv_qp_attr attr{};
  ibv_qp_init_attr init{};
  if (device.is_iwarp() || !may_have_refused_rdma(connection)) return 0ms;
  // mana cannot say, so each of its connections waits a little.
  if (device.query(connection.qp(), attr, IBV_QP_STATE, init) != 0) return 20ms;
  return attr.qp_state == IBV_QPS_ERR ? kLastWords : 0ms;
}

}  // namespace

// Safe anywhere under the lock. `why` is null for an end that is no surprise.
void Pool::break_connection(Connection& connection, const char* why) {
  if (std::exchange(connection.state, State::broken) == State::broken) return;
  if (why != nullptr) {
    log(LogLevel::info, "%s: the connection with %s broke: %s", host_.device.name(),
        connection.route.remote.text().c_str(), why);
  }
  connection.due = kNever;
  call_background();
}

void Pool::watch_connection(Connection& connection, Time now) {
  if (connection.is_open()) watch_open(connection, now);
  if (connection.state != State::broken && now >= connection.due) {
    if (connection.state == State::held) {
      Receiver* target = nullptr;
      wire::Answer answer = judge(connection, target);
      if (answer.verdict == wire::Verdict::ok) answer.verdict = wire::Verdict::busy;
      return reject(connection, answer);
    }
    if (connection.founder != nullptr) on_silence(abandon_attempt(connection), now);
    break_connection(connection, nullptr);
  }
  if (connection.state == State::broken) {
    if (connection.operations != 0 && connection.due == kNever) {
      host_.device.move_to(connection.qp(), IBV_QPS_ERR);
      connection.due = now + kLastWords;
    }
    if (connection.due == kNever) {
      const Clock::duration wait = time_for_flushes(host_.device, connection);
      if (wait > 0ms) connection.due = now + wait;
    }
    const bool awaits_cause = connection.due != kNever && may_have_refused_rdma(connection);
    if ((connection.operations == 0 && !awaits_cause) || now >= connection.due) {
      return take_apart(connection);
    }
    if (awaits_cause) due_at(now + 1ms);
  }
  due_at(connection.due);
}

void Pool::watch_open(Connection& connection, Time now) {
  const Options& options = host_.options;
  const bool expecting = connection.closing() || !connection.landings.empty() ||
                         std::ranges::any_of(connection.channels, [](const Flow* flow) {
                           return flow != nullptr && flow->has_work();
                         });
  // Silence counts from the last look at which nothing was expected.
  if (std::exchange(connection.heard, false) || !expecting) connection.last_heard = now;
  if (std::exchange(connection.carried, false)) connection.last_carried = now;
  const Clock::duration look =
      std::min<Clock::duration>({kLongestLook, options.rd_timeout / 8,
                                 std::max<Clock::duration>(options.pool_idle / 2, 1ms)});
  due_at(now + look);

  if (connection.is_outdated()) return break_connection(connection, "its queue pair has changed");
  if (!expecting) {
    // The active end of a direct connection knows better whether it is in use.
    const int patience = connection.target != nullptr ? 2 : 1;
    if (now - connection.last_carried >= patience * options.pool_idle) begin_closing(connection);
    return;
  }

  const Clock::duration silence = now - connection.last_heard;
  Clock::duration most = options.rd_timeout / 2 + time_for_payloads(connection);
  if (connection.closing() && !connection.direct) most = std::min(most, kSilenceWhileClosing);
  if (silence >= most) {
    for (Flow* flow : connection.channels) {
      if (flow == nullptr || !flow->has_work()) continue;
      flow->deadline = std::min(flow->deadline, now - most + options.rd_timeout);
      flow->deadline = std::max(flow->deadline, now + options.rd_timeout / 4);
    }
    break_connection(connection, "the peer is silent");
  } else if (silence >= look && connection.last_ping < connection.last_heard + look) {
    // The device finds out at once if the other end has gone.
    connection.last_ping = now;
    connection.flags |= wire::FrameHeader::kPing;
    busy_.push_back(connection);
  }
}

void Pool::watch_flow(Flow& flow, Time now) {
  if (flow.has_work()) {
    if (now >= flow.give_up_at) return fail_flow(flow, flow.give_up_status);
    // An open flow's connection has a watch of its own.
    if (flow.state != Flow::State::open) {
      if (now >= flow.deadline) return give_up(flow, "it has not answered within rd_timeout");
      due_at(flow.deadline);
    }
    due_at(flow.give_up_at);
  }
  if (flow.state == Flow::State::open && flow.paused && !flow.resumable) {
    if (now < flow.not_before) return due_at(flow.not_before);
    flow.paused = false;
    schedule(flow);
  }
  if (flow.connection != nullptr || flow.has_work()) return;

  // A verdict on a peer, that it is plain or dead, stands for as long as the program sends to it.
  if (flow.state == Flow::State::plain || flow.failed) {
    if (std::exchange(flow.used, false)) flow.since = now;
    if (now < flow.since + host_.options.pool_idle)
      return due_at(flow.since + host_.options.pool_idle);
    if (flow.failed) flow.peer.speaks_rd = false;
  }
  if (flow.sender.last_flow == &flow) flow.sender.last_flow = nullptr;
  flow.peer.flow.reset();
}

// Never called inside a poll.
void Pool::take_apart(Connection& connection) {
  connection.state = State::broken;
  const bool was_equipped = connection.qp() != nullptr;
  if (was_equipped) {
    // Once for the frames that a vendor's destroy would drop, once for what it leaves behind.
    drain();
    if (host_.device.is_iwarp()) {
      connection.id.disconnect();
    } else if (connection.target != nullptr && connection.flushed && !connection.failed) {
      // A device that refuses RDMA fails the queue pair, and no completion says why.
      connection.target->note_violation(connection.hello.via);
    }
    connection.id = {};
    connection.destroy_qp();
    drain();
    lanes_[connection.lane].room += static_cast<int>(connection.completions());
    counters_.pinned_bytes.subtract(connection.pinned());
    counters_.connections.subtract();
  }

  const bool had_landings = !connection.landings.empty();
  for (; !connection.landings.empty(); connection.landings.pop_back()) {
    connection.target->queue.give_back(connection.landings.back().original);
  }
  for (const auto& binding : connection.bindings) {
    if (binding) unbind(*binding);
  }
  if (connection.founder != nullptr) abandon_attempt(connection);
  const Time now = Clock::now();
  for (Flow* flow : connection.channels) {
    if (flow == nullptr) continue;
    unbind(*flow);
    if (flow->under_way()) {
      flow->deadline = std::min(flow->deadline, now + host_.options.rd_timeout);
      flow->doubt_since = std::min(flow->doubt_since, now);
    }
    flow->holding = false;
    if (!flow->operations.empty() && flow->sender.stops_on_error)
      fail_flow(*flow, IBV_WC_RETRY_EXC_ERR);
    while (!flow->operations.empty()) {
      finish(flow->sender, flow->operations.pop_front(), IBV_WC_RETRY_EXC_ERR);
    }
    rewind(*flow);
    if (flow->has_work()) wait_for_connection(*flow);
  }
  if (connection.counted) quota_->give_back(*this);
  connections_[connection.index].reset();
  if (had_landings) receives_posted();
}

void Pool::take_apart_if(const std::function<bool(const Connection&)>& doomed) {
  for (size_t i = 0; i < connections_.size(); ++i) {
    if (connections_[i] && doomed(*connections_[i])) take_apart(*connections_[i]);
  }
}

}  // namespace verbshim
