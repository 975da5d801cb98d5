#include "emul/pool/slot_arbiter.h"

namespace verbshim {
namespace {

// A busy connection keeps its slot for a turn, which is long against the cost of making it.
constexpr Clock::duration kMinTurn = 20ms;
constexpr int kHandshakesInATurn = 4;
constexpr auto kQuietBeforeIdle = 4ms;
constexpr auto kRecheck = 5ms;
constexpr Clock::duration kMinSilence = 50ms;
constexpr Clock::duration kMaxSilence = 2s;

bool is_silent(const Connection& connection) {
  if (connection.state() == Connection::State::accepted) return true;
  // RDMA passes unseen.
  return connection.is_open() && !connection.active && !connection.has_carried &&
         !connection.carried && connection.tx_streams.empty() && !connection.allows_rdma();
}

bool is_idle(const Connection& connection, Time now) {
  // The passive end of a direct connection does not see the RDMA that it carries.
  return connection.target == nullptr && now - connection.last_carried >= kQuietBeforeIdle &&
         !connection.any_flow([](const TxFlow& flow) { return flow.has_work() && !flow.paused; });
}

}  // namespace

void SlotArbiter::run(CmChannel& channel, bool owes_a_slot, Time now) {
  // Attempts leave room for peers' requests, and those at silent hosts leave room for the others.
  const uint32_t size = cache_.quota.limit(ctx_.options.pool_size, now);
  std::array<int64_t, 2> attempts_left{std::max(size / 2, 1U), std::max(size / 4, 1U)};
  std::vector<Connection*> requests;
  for (Connection& connection : cache_.all()) {
    if (connection.state() == Connection::State::held) requests.push_back(&connection);
    if (const TxFlow* flow = connection.initiator) {
      --attempts_left[flow->silences != 0 ? 1 : 0];
    } else if (connection.active && !connection.is_probe() && connection.is_broken() &&
               connection.deadline <= now) {
      // An attempt that has timed out keeps its slot for as long as its call sleeps.
      --attempts_left[1];
    }
  }
  std::ranges::sort(requests, std::ranges::greater(), &Connection::since);

  uint32_t wanted = 0;
  const Connection* oldest_unserved = nullptr;
  const auto serve_requests_before = [&](Time time) {
    for (; !requests.empty() && requests.back()->since <= time; requests.pop_back()) {
      Connection& request = *requests.back();
      // A process that talks to itself needs both ends at once.
      const uint32_t limit =
          std::max(size, cache_.quota.is_shared_with(request.peer_pool) ? 2U : 1U);
      if (wanted == 0 && cache_.quota.take(limit)) {
        acceptor_.accept(request, now);
        continue;
      }
      ++wanted;
      if (oldest_unserved == nullptr) oldest_unserved = &request;
    }
  };

  // Serving one flow may move others, so the loop is over a copy. None is freed meanwhile.
  std::vector<TxFlow*> flows;
  for (TxFlow& flow : transport_.tx_flows.waiting) flows.push_back(&flow);
  for (TxFlow* flow : flows) {
    serve_requests_before(flow->since);
    if (flow->state != TxFlow::State::waiting) continue;
    if ((flow->stalls == 0 || flow->retry_at <= now) && transport_.tx_flows.try_to_join(*flow))
      continue;
    if (flow->retry_at > now) {
      transport_.housekeeping.schedule(flow->retry_at);
      continue;
    }
    if (cache_.shared_for(*flow) != nullptr || attempts_left[flow->silences != 0 ? 1 : 0]-- <= 0)
      continue;
    if (wanted == 0 && cache_.quota.take(size)) {
      connector_.start(*flow, channel, now);
    } else {
      ++wanted;
    }
  }
  serve_requests_before(kNever);

  for (auto& offered = transport_.tx_flows.offered; !offered.empty();) {
    TxFlow& flow = offered.pop_front();
    if (cache_.has_room_for_raw() && cache_.quota.take(size))
      connector_.start_raw(flow, channel, now);
  }
  transport_.datagrams.has_room = cache_.quota.slots_in_use() < size - size / 4;

  if (wanted != 0 || owes_a_slot) last_full_ = now;
  if (wanted != 0) {
    transport_.housekeeping.schedule(now + kRecheck);
    cache_.quota.ask_others(wanted, now.time_since_epoch() / kMinTurn);
  }
  if (wanted != 0 || owes_a_slot) evict(std::max(wanted, 1U), oldest_unserved, now);
}

// Cuts connections whose peers have asked for them and then said nothing. They carry nothing, so
// they need no draining. Returns how many.
uint32_t SlotArbiter::cut_silent(uint32_t wanted, Time now) {
  const Clock::duration grace =
      std::max(kMinSilence,
               kHandshakesInATurn * std::max(cache_.first_frame_time, connector_.handshake_time()));
  uint32_t cut = 0;
  for (Connection& connection : cache_.all()) {
    if (cut == wanted || !is_silent(connection) || now - connection.since < grace) continue;
    engine_.counters().evictions.add();
    connection.fail("its peer says nothing, and others need the slot");
    ++cut;
  }
  // The peers may only be slow, and then none would ever get through.
  if (cut != 0 && now - std::exchange(last_cut_, now) >= grace / 2) {
    cache_.first_frame_time = std::max(cache_.first_frame_time,
                                       std::min(grace * 5 / 4, kMaxSilence) / kHandshakesInATurn);
  }
  return cut;
}

void SlotArbiter::evict(uint32_t wanted, const Connection* oldest_request, Time now) {
  const Clock::duration turn = std::max(kMinTurn, kHandshakesInATurn * connector_.handshake_time());
  std::vector<Connection*> candidates;
  Connection* youngest_attempt = nullptr;
  uint32_t slots = 0;
  uint32_t busy = 0;
  for (Connection& connection : cache_.all()) {
    if (!connection.has_slot) continue;
    if (const TxFlow* flow = connection.initiator) {
      if (youngest_attempt == nullptr || flow->since > youngest_attempt->initiator->since)
        youngest_attempt = &connection;
      continue;
    }
    // Attempts do not count, or they could wait for each other while no connection ever leaves.
    ++slots;
    if (connection.is_closing() || connection.is_broken()) {
      wanted -= std::min(wanted, 1U);
    } else if (connection.is_open() && !is_silent(connection)) {
      const bool idle = is_idle(connection, now);
      if (!idle) ++busy;
      if (idle || now - connection.since >= turn) candidates.push_back(&connection);
    }
  }
  wanted -= cut_silent(wanted, now);
  std::ranges::sort(candidates, {}, [](const Connection* each) {
    return std::pair(each->last_carried, each->since);
  });
  for (Connection* connection : candidates) {
    if (wanted == 0) break;
    if (!is_idle(*connection, now)) {
      // Half of the slots changing hands is enough for those who wait.
      if (busy <= slots / 2) continue;
      --busy;
    }
    --wanted;
    engine_.counters().evictions.add();
    transport_.scheduler.close(*connection);
  }
  if (slots == 0 && oldest_request != nullptr && youngest_attempt != nullptr &&
      youngest_attempt->initiator->since > oldest_request->since) {
    transport_.tx_flows.abandon_attempt(*youngest_attempt);
  }
}

}  // namespace verbshim
