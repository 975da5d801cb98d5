#include "emul/pool/watchdog.h"

namespace verbshim {
namespace {

// A broken connection waits this long for the device to say how its RDMA ended.
constexpr auto kFlushTimeout = 500ms;
// Cutting a shared connection loses nothing, so a silent peer delays an eviction only briefly.
constexpr Clock::duration kSilenceWhileClosing = 2s;
constexpr Clock::duration kMaxCheckInterval = 1s;
// Where there is another path, a connection is cut once a ping has had no answer for this long.
constexpr Clock::duration kPathCheckInterval = 250ms;
constexpr Clock::duration kPathTimeout = 1s;
constexpr int kHasteWithAnotherPath = 16;
// Frames queue behind payloads, so silence means less while one is in flight.
constexpr uint32_t kSlowestBytesPerSecond = 1 << 20;

Clock::duration time_for_payloads(const Connection& connection) {
  uint64_t bytes = 0;
  for (const auto& receive : connection.rendezvous_rx.receives()) bytes += receive.length;
  if (const TxFlow* flow = connection.direct_flow()) {
    for (const SendWqe& wqe : flow->unacked) {
      bytes += wqe.record.length;
      if (connection.raw) break;
    }
    for (const SendWqe& wqe : flow->on_device) bytes += wqe.record.length;
  }
  return std::chrono::milliseconds(bytes / (kSlowestBytesPerSecond / 1000));
}

// Only the completions of a passive connection tell whether it failed for that reason.
bool cause_is_unknown(const Connection& connection) {
  return connection.may_have_refused_rdma() && connection.ring.qp() != nullptr &&
         !connection.flushed && !connection.had_error;
}

// On irdma a peer's disconnect can overtake the flushes of the failure that caused it.
Clock::duration time_for_flushes(const Connection& connection) {
  const Device& device = connection.ring.device();
  if (connection.ring.requests() != 0) return kFlushTimeout;
  if (device.is_iwarp() || !cause_is_unknown(connection)) return 0ms;
  ibv_qp_attr attr{};
  ibv_qp_init_attr init{};
  // mana cannot say, so each of its connections waits a little.
  if (device.query(connection.ring.qp(), attr, IBV_QP_STATE, init) != 0) return 20ms;
  return attr.qp_state == IBV_QPS_ERR ? kFlushTimeout : 0ms;
}

}  // namespace

void Watchdog::run(Time now) {
  for (Connection& connection : cache_.all()) {
    if (connection.is_open()) {
      check_open(connection, now);
    } else if (connection.is_broken()) {
      // An attempt that a step has broken still has its initiator.
      if (connection.initiator != nullptr) transport_.tx_flows.abandon_attempt(connection);
    } else if (now < connection.deadline) {
      transport_.housekeeping.schedule(connection.deadline);
    } else if (connection.state() == Connection::State::held) {
      acceptor_.expire(connection);
    } else {
      connection.initiator != nullptr ? connector_.on_silence(connection)
                                      : connection.fail(nullptr);
    }
    if (connection.is_broken() && !connection.is_being_destroyed) check_broken(connection, now);
  }
}

void Watchdog::check_broken(Connection& connection, Time now) {
  if (connection.flush_deadline == kNever) {
    connection.ring.stop_requests();
    connection.flush_deadline = now + time_for_flushes(connection);
  }
  const bool awaits_cause = cause_is_unknown(connection);
  if (now >= connection.flush_deadline || (connection.ring.requests() == 0 && !awaits_cause))
    return cache_.destroy_later(connection);
  transport_.housekeeping.schedule(awaits_cause ? now + 1ms : connection.flush_deadline);
}

void Watchdog::check_open(Connection& connection, Time now) {
  const Options& options = ctx_.options;
  const bool expects_frames = connection.is_closing() || !connection.rendezvous_rx.empty() ||
                              connection.any_flow(std::mem_fn(&TxFlow::has_work));
  // Silence counts from the last check at which nothing was expected.
  if (std::exchange(connection.heard, false) || !expects_frames) connection.last_heard = now;
  if (std::exchange(connection.carried, false)) {
    connection.last_carried = now;
    connection.has_carried = true;
  }
  const bool has_other_paths = transport_.paths.find(connection.route) != nullptr;
  const auto interval = std::min<Clock::duration>(
      {has_other_paths ? kPathCheckInterval : kMaxCheckInterval, options.rd_timeout / 8,
       std::max<Clock::duration>(options.pool_idle / 2, 1ms)});
  transport_.housekeeping.schedule(now + interval);

  if (connection.is_outdated()) return connection.fail("its queue pair has changed");
  if (!expects_frames) {
    // The active end of a direct connection knows better whether it is in use.
    const auto max_idle = (connection.target != nullptr ? 2 : 1) * options.pool_idle;
    if (now - connection.last_carried >= max_idle) transport_.scheduler.close(connection);
    return;
  }

  const Clock::duration silence = now - connection.last_heard;
  const Clock::duration payloads = time_for_payloads(connection);
  const Clock::duration hasty_payloads = payloads / (has_other_paths ? kHasteWithAnotherPath : 1);
  Clock::duration limit = options.rd_timeout / 2 + payloads;
  // The device retries an RNR without a word, and only frames can tell whether the peer runs.
  if (connection.raw) limit = 2 * interval + hasty_payloads;
  if (connection.is_closing() && !connection.direct) limit = std::min(limit, kSilenceWhileClosing);
  const bool has_pinged = connection.last_ping >= connection.last_heard + interval;
  if (has_other_paths && has_pinged &&
      now - connection.last_ping >= kPathTimeout + hasty_payloads) {
    connection.is_unreachable = true;
    connection.fail("its path is silent");
  } else if (silence >= limit) {
    for (TxFlow* flow : connection.tx_streams) {
      if (flow == nullptr || !flow->has_work()) continue;
      flow->deadline = std::max(std::min(flow->deadline, now - limit + options.rd_timeout),
                                now + options.rd_timeout / 4);
    }
    connection.fail("the peer is silent");
  } else if (!connection.raw && silence >= interval && !has_pinged) {
    connection.last_ping = now;
    transport_.scheduler.ping(connection);
  }
}

}  // namespace verbshim
