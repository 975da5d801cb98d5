#include "emul/pool/path_monitor.h"

namespace verbshim {
namespace {

constexpr Clock::duration kProbeInterval = 1s;
// The hold-down time doubles with each return that lasts for less than kLastingReturn.
constexpr Clock::duration kHoldDown = 5s;
constexpr uint8_t kMaxFlaps = 6;
constexpr Clock::duration kLastingReturn = 1min;
// For so long after a return, a peer that connects to a standby has only not heard of it yet.
constexpr Clock::duration kReturnNotice = 2s;
constexpr uint32_t kSlotsForEachProbe = 8;

// Messages are sent again after a cut, and RDMA would fail.
bool may_carry_rdma(const Connection& connection) {
  const auto is_using_it = [](const TxFlow& flow) {
    return !flow.on_device.empty() || flow.is_invalidating();
  };
  return connection.allows_rdma() || connection.any_flow(is_using_it);
}

}  // namespace

void PathMonitor::run(CmChannel& channel, Time now) {
  if (table_.hosts().empty()) return;
  for (Connection& connection : cache_.all()) {
    if (connection.has_opened && !std::exchange(connection.is_path_noted, true))
      on_open(connection, now);
  }
  // Only an end that sends needs to know.
  std::vector<PeerHost*> moved;
  for (const Connection& connection : cache_.all()) {
    if (!connection.is_open() || !connection.is_rerouted() || connection.tx_streams.empty())
      continue;
    PeerHost* host = table_.find(connection.route);
    if (host != nullptr && host->has_moved()) moved.push_back(host);
  }
  for (PeerHost* host : moved) watch_first_path(*host, channel, now);
  if (std::exchange(table_.has_changed, false)) publish();
}

// Between standbys each end follows only its own choice, or two ends could chase each other.
void PathMonitor::on_open(const Connection& connection, Time now) {
  PeerHost* host = table_.find(connection.route);
  if (host == nullptr || connection.path == host->current || connection.is_broken()) return;
  if (connection.active || !connection.is_rerouted() ||
      (!host->has_moved() && now >= host->returned_at + kReturnNotice)) {
    move(*host, connection.path, now);
  }
}

void PathMonitor::move(PeerHost& host, const RailPath& to, Time now) {
  const bool leaves_first = !host.has_moved();
  host.current = to;
  table_.has_changed = true;
  engine_.counters().path_moves.add();
  log(LogLevel::warn, "%s: traffic with %s has moved %s, from %s at %s to %s", ctx_.device.name(),
      host.first().route.remote.text().c_str(),
      host.has_moved() ? "to a standby path" : "back to its first path",
      cache_.device_of(to.rail).name(), to.route.local.text().c_str(),
      to.route.remote.text().c_str());
  if (leaves_first) {
    const bool has_flapped = now < host.returned_at + kLastingReturn;
    host.flaps = has_flapped ? std::min<uint8_t>(host.flaps + 1, kMaxFlaps) : 0;
    host.good_since = kNever;
    host.probe_answered = false;
  }
  if (!host.has_moved()) host.returned_at = now;
  if (leaves_first || !host.has_moved()) leave_other_paths(host, leaves_first);
  for (TxFlow& flow : transport_.tx_flows.waiting) {
    if (!flow.path().route.has_ends_of(host.first().route)) continue;
    flow.next_path.reset();
    flow.silences_on_path = 0;
    if (flow.stalls == 0) flow.retry_at = {};
  }
}

// A path that has failed cannot drain a connection, so waiting for that would only lose time.
void PathMonitor::leave_other_paths(const PeerHost& host, bool has_failed) {
  for (Connection& connection : cache_.all()) {
    if (!connection.route.has_ends_of(host.first().route) || connection.path == host.current ||
        (has_failed && connection.is_rerouted())) {
      continue;
    }
    if (connection.initiator != nullptr) {
      transport_.tx_flows.abandon_attempt(connection);
    } else if (connection.is_open() && has_failed && !may_carry_rdma(connection)) {
      connection.fail(nullptr);
    } else if (connection.is_open()) {
      transport_.scheduler.close(connection);
    }
  }
}

void PathMonitor::watch_first_path(PeerHost& host, CmChannel& channel, Time now) {
  if (!host.has_moved()) return;
  const Time due = host.probed_at + kProbeInterval;
  if (now < due) return transport_.housekeeping.schedule(due);
  // After a pause in the probes, the earlier ones prove nothing.
  const bool is_good = std::exchange(host.probe_answered, false) && now < due + kHoldDown;
  host.good_since = is_good ? std::min(host.good_since, host.probed_at) : kNever;
  if (is_good && now - host.good_since >= kHoldDown * (1 << host.flaps))
    return move(host, host.first(), now);
  host.probed_at = now;
  transport_.housekeeping.schedule(now + kProbeInterval);
  if (cache_.find(host.probe) == nullptr) start_probe(host, channel, now);
}

// A probe is a connection request that is nobody's, so the peer's kernel or pool rejects it. That
// shows that the path works both ways, and every version does it.
void PathMonitor::start_probe(PeerHost& host, CmChannel& channel, Time now) {
  const auto all = cache_.all();
  const uint32_t others = std::count_if(all.begin(), all.end(), std::mem_fn(&Connection::is_probe));
  Connection& probe = cache_.add(0);
  host.probe = probe.key;
  probe.probed = &host;
  probe.active = true;
  probe.path = host.first();
  probe.route = probe.path.route;
  probe.enter(Connection::State::connecting);
  probe.deadline = now + kProbeInterval * 3 / 4;
  transport_.housekeeping.schedule(probe.deadline);
  // On iWARP a request needs a queue pair, and may keep it for minutes.
  if (ctx_.device.is_iwarp()) {
    const uint32_t size = cache_.quota.limit(ctx_.options.pool_size, now);
    probe.has_slot = others <= size / kSlotsForEachProbe && cache_.quota.take(size);
    if (!probe.has_slot) return probe.fail(nullptr);
  }
  cache_.post(probe.key, [this, &channel](Connection& made) {
    cache_.sleep_in(made, [&] {
      made.id = CmId(channel, ctx_.device, made.key);
      made.id.resolve_address(made.route, ctx_.options.pool_ports.first);
    });
  });
}

void PathMonitor::on_event(Connection& probe, const CmEvent& event) {
  if (event.type == RDMA_CM_EVENT_ADDR_RESOLVED && probe.id.is_on(ctx_.device))
    return cache_.sleep_in(probe, [&] { probe.id.resolve_route(); });
  if (event.type == RDMA_CM_EVENT_ROUTE_RESOLVED) return send_probe(probe);
  probe.probed->probe_answered = event.type == RDMA_CM_EVENT_REJECTED;
  probe.fail(nullptr);
}

// No connection has queue pair 0, so the peer's kernel cannot take this for a stale one's
// successor.
void PathMonitor::send_probe(Connection& probe) try {
  if (ctx_.device.is_iwarp()) cache_.create_qp(probe, nullptr, 1);
  cache_.sleep_in(probe, [&] { probe.id.connect({probe.qp_num, 1, 1, {}}); });
} catch (const std::exception& error) {
  if (errno_of(error) != ECONNREFUSED) throw;
  probe.probed->probe_answered = true;
  probe.fail(nullptr);
}

void PathMonitor::publish() {
  std::vector<PeerPath> paths;
  for (const auto& [token, host] : table_.hosts()) {
    if (host.paths.size() == 1) continue;
    paths.push_back({.peer = host.first().route.remote.bytes,
                     .remote = host.current.route.remote.bytes,
                     .device = cache_.device_of(host.current.rail).name()});
  }
  publish_paths(engine_.counters(), paths);
}

}  // namespace verbshim
