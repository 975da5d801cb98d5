#include "emul/pool/acceptor.h"

#include "common/log.h"
#include "emul/cm/infiniband.h"

namespace verbshim {
namespace {

constexpr ptrdiff_t kMaxHeld = 256;

// What a peer claims is believed only up to a point.
Clock::duration time_waited(const wire::Hello& hello) {
  return std::min<Clock::duration>(hello.waited_ms * 1ms, 1min);
}
Clock::duration timeout_of(const wire::Hello& hello) {
  return std::min<Clock::duration>(hello.timeout_ms * 1ms, 4s);
}

// The listener hears every device of the host, and each numbers its queue pairs alike.
bool is_meant_for(const Device& device, const CmId& request) {
  if (!request.is_on(device)) return false;
  const Route route = request.route();
  if (!route.is_infiniband) return true;
  constexpr uint16_t kPartitionBits = 0x7fff;
  uint16_t own = 0;
  return ibv_query_pkey(device.context(), request.get()->port_num, 0, &own) == 0 &&
         (be16toh(own ^ route.pkey) & kPartitionBits) == 0;
}

}  // namespace

void Acceptor::on_request(const CmEvent& event) {
  CmId id(event.id);
  if (id.get()->ps == RDMA_PS_UDP) {
    return cache_.manager.unlocked([&] {
      tell_gid(id);
      id = {};
    });
  }
  const auto hello = wire::parse<wire::Hello>(event.data());
  if (!hello) return cache_.manager.unlocked([&] { std::exchange(id, {}).reject({}); });

  const std::optional<uint8_t> rail = cache_.manager.unlocked([&] { return find_rail(id); });
  Connection& request = cache_.add(rail.value_or(0));
  request.id = std::move(id);
  request.id.set_owner(request.key);
  request.route = request.path.route = request.id.route();
  request.hello = *hello;
  const bool is_rerouted =
      hello->max_version >= 2 && (hello->features & wire::Hello::kRerouted) != 0;
  const bool is_ours = rail && (is_rerouted ? identify(request) : *rail == 0);
  request.direct = hello->direct != 0;
  request.version = std::min(hello->max_version, wire::kMaxVersion);
  if (request.version >= 2) request.features = hello->features & request.usable_features();
  request.raw =
      hello->direct == wire::Hello::kRawConnection && (request.features & wire::kRaw) != 0;
  request.rdma_qkey = hello->qkey;
  request.peer_pool = hello->pool;
  request.peer_reads = std::min(event.peer_initiator_depth, request.max_reads());
  request.since = Clock::now() - time_waited(*hello);
  // An answer of busy, within the peer's time-out, tells it that this end lives.
  request.deadline = Clock::now() + timeout_of(*hello) / 2;
  transport_.housekeeping.request();

  wire::Answer answer = is_ours ? answer_for(request) : wire::Answer{.status = wire::Status::gone};
  if (answer.status == wire::Status::ok) {
    const auto all = cache_.all();
    const auto is_held = [](const Connection& each) {
      return each.state() == Connection::State::held;
    };
    if (std::count_if(all.begin(), all.end(), is_held) <= kMaxHeld) return;
    answer.status = wire::Status::busy;
  }
  request.rejection = answer;
  cache_.destroy_now(request);
}

std::optional<uint8_t> Acceptor::find_rail(const CmId& request) const {
  for (size_t rail = 0; rail <= cache_.standbys.size(); ++rail) {
    if (is_meant_for(cache_.device_of(rail), request)) return rail;
  }
  return std::nullopt;
}

// Gives a rerouted request the addresses of the programs, or returns false if it has no claim to
// any.
bool Acceptor::identify(Connection& request) {
  uint64_t& known_pool = request.hello.known_pool;
  const PeerHost* host = transport_.paths.identify(known_pool & ~uint64_t{1}, request.path);
  if (host == nullptr) {
    log(LogLevel::info,
        "%s: refused %s, which is no standby of a known peer's that pool_allow admits",
        ctx_.device.name(), request.route.remote.text().c_str());
    return false;
  }
  request.route = host->first().route;
  known_pool = (known_pool & 1) != 0 ? cache_.pool_id : 0;
  return true;
}

wire::Answer Acceptor::answer_for(Connection& request) {
  const wire::Hello& hello = request.hello;
  if (request.version < std::max(hello.min_version, wire::kMinVersion))
    return {.status = wire::Status::bad_version};
  RxEndpoint* target = transport_.rx_flows.find(hello.service, hello.target);
  if (target == nullptr) return {.status = wire::Status::gone};
  if (hello.depth < wire::kMinDepth || hello.depth > wire::kMaxDepth) {
    log(LogLevel::warn, "%s: refused %s, which breaks the protocol with a depth of %u",
        ctx_.device.name(), request.route.remote.text().c_str(), hello.depth);
    return {.status = wire::Status::denied};
  }
  if (!is_allowed(ctx_.options, request.route.remote)) {
    log(LogLevel::warn, "%s: refused %s, which pool_allow does not admit", ctx_.device.name(),
        request.route.remote.text().c_str());
    return {.status = wire::Status::denied};
  }

  if (target->replies != nullptr) {
    transport_.tx_flows.learn(*target->replies, {request.route.remote, hello.source},
                              hello.source_incarnation, hello.pool);
  }
  wire::Answer answer{.version = request.version,
                      .depth = wire::kMinDepth,
                      .pool = cache_.pool_id,
                      .incarnation = target->incarnation,
                      .features = request.features};
  if (request.direct) {
    // RDMA never passes through this end's software, so it is admitted now or not at all.
    const Admission admission = target->admit(hello.recv_qpn, hello.source);
    answer.status = admission.status;
    answer.access = request.raw ? 0 : admission.access_for(hello);
    if (request.raw &&
        (!admission.is_local || target->raw != nullptr || !ctx_.capabilities.acks_mean_delivery() ||
         !(request.has_slot || cache_.has_room_for_raw()))) {
      answer.status = wire::Status::busy;
    }
  } else if (is_redundant(request)) {
    answer.status = wire::Status::joined;
  }
  return answer;
}

// Whether the two pools have a shared connection already, or the one that this end asked for wins.
bool Acceptor::is_redundant(const Connection& request) {
  const uint64_t peer = request.peer_pool;
  for (Connection& other : cache_.all()) {
    if (&other == &request || other.direct || other.is_closing() ||
        !other.route.has_ends_of(request.route) || other.path != request.path)
      continue;
    if (other.initiator != nullptr && other.initiator->peer.pool == peer &&
        peer != cache_.pool_id) {
      if (cache_.pool_id > peer) return true;
      transport_.tx_flows.abandon_attempt(other);
    } else if (other.is_open() && other.peer_pool == peer) {
      if (request.hello.known_pool != cache_.pool_id) return true;
      // The peer has no such connection, so this one may be dead.
      transport_.scheduler.ping(other);
    }
  }
  return false;
}

void Acceptor::expire(Connection& request) {
  wire::Answer& answer = request.rejection.emplace(answer_for(request));
  if (answer.status == wire::Status::ok) answer.status = wire::Status::busy;
  cache_.destroy_later(request);
}

void Acceptor::accept(Connection& request, Time now) {
  request.has_slot = true;
  request.enter(Connection::State::connecting);
  // Much may have changed while the request was held.
  const wire::Answer answer = answer_for(request);
  if (answer.status != wire::Status::ok) {
    request.rejection = answer;
    return cache_.destroy_later(request);
  }
  if (request.direct)
    request.target = transport_.rx_flows.find(request.hello.service, request.hello.target);
  request.access = answer.access;
  if (request.direct) cache_.fence(request, request.hello.source_incarnation, request.hello.target);
  request.since = now;
  request.deadline = now + 2 * timeout_of(request.hello) + 1s;
  transport_.housekeeping.schedule(request.deadline);
  cache_.post(request.key, [this, answer](Connection& made) {
    const RxEndpoint* target = made.target;
    // This is the answer if the device has no room for the connection.
    made.rejection.emplace(answer).status = wire::Status::busy;
    cache_.create_qp(made, target != nullptr ? target->pd : nullptr,
                     target != nullptr ? target->max_sge : 1);
    if (made.route.is_infiniband) {
      cache_.sleep_in(
          made, [&] { made.return_path = find_return_path(made.ring.device(), made.path.route); });
    }
    made.rejection.reset();
    cache_.move_to_rts(made, made.hello.depth, made.peer_reads, made.peer_reads);
    made.enter(Connection::State::accepted);
    made.since = Clock::now();
    const CmParameters offer{made.ring.qp()->qp_num, made.peer_reads, made.peer_reads,
                             wire::bytes_of(answer)};
    cache_.sleep_in(made, [&] { made.id.accept(offer); });
  });
}

}  // namespace verbshim
