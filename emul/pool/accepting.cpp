// The passive side of making a connection.
#include <algorithm>

#include "emul/log.h"
#include "emul/pool/pool.h"

namespace verbshim {
namespace {

using namespace std::chrono_literals;
using wire::Verdict;

constexpr ptrdiff_t kMostHeld = 256;
// Limits on what a request claims.
constexpr std::chrono::milliseconds kMostClaimedWait = 1min;
constexpr std::chrono::milliseconds kMostClaimedPatience = 4s;

std::chrono::milliseconds patience_of(const wire::Hello& hello) {
  return std::min(std::chrono::milliseconds(hello.patience_ms), kMostClaimedPatience);
}

}  // namespace

void Pool::on_request(const CmEvent& event, Time now) {
  CmId id(event.id, nullptr);
  const auto hello = wire::parse<wire::Hello>(event.data());
  if (!hello) return id.reject({});

  Connection& request = new_connection();
  request.id = std::move(id);
  request.id.set_owner(&request);
  request.route = request.id.route();
  request.hello = *hello;
  request.direct = hello->direct != 0;
  request.peer_pool = hello->pool;
  request.peer_reads = std::min(event.peer_initiator_depth, most_reads());
  request.since = now - std::min(std::chrono::milliseconds(hello->waited_ms), kMostClaimedWait);
  // A busy answer within its patience tells the peer that this end lives.
  request.due = now + patience_of(*hello) / 2;

  Receiver* target = nullptr;
  wire::Answer answer = judge(request, target);
  const auto held = std::ranges::count_if(connections_, [](const auto& connection) {
    return connection && connection->state == Connection::State::held;
  });
  if (answer.verdict == Verdict::ok && held > kMostHeld) answer.verdict = Verdict::busy;
  if (answer.verdict != Verdict::ok) reject(request, answer);
}

wire::Answer Pool::judge(const Connection& request, Receiver*& target) {
  const wire::Hello& hello = request.hello;
  const std::vector<Subnet>& allowed = host_.options.pool_allow;
  const auto found = receivers_.find(receiver_key(hello.service, hello.target));
  if (hello.lowest_version > wire::kVersion || hello.highest_version < wire::kVersion) {
    return {.verdict = Verdict::bad_version};
  }
  // The listener hears every device of the host, and each numbers its queue pairs alike.
  if (found == receivers_.end() || !request.id.is_on(host_.device))
    return {.verdict = Verdict::gone};
  if (hello.depth < wire::kLeastDepth || hello.depth > wire::kMostDepth ||
      (!allowed.empty() && std::ranges::none_of(allowed, [&](const Subnet& subnet) {
        return request.route.remote.within(subnet);
      }))) {
    return {.verdict = Verdict::denied};
  }

  target = found->second;
  if (target->replies != nullptr) {
    learn(*target->replies, {request.route.remote, hello.source}, hello.source_incarnation,
          hello.pool);
  }
  wire::Answer answer{.depth = depth_, .pool = id_, .incarnation = target->incarnation};
  if (request.direct) {
    // RDMA never passes through this end's software, so it is admitted now or not at all.
    const Admission admission = target->admit(hello.via, hello.source);
    answer.verdict = admission.verdict;
    answer.access = admission.access_for(hello);
  } else if (is_redundant(request)) {
    answer.verdict = Verdict::joined;
  }
  return answer;
}

// Whether the two pools have a shared connection already, or the one that this end asked for wins.
bool Pool::is_redundant(const Connection& request) {
  const uint64_t peer = request.peer_pool;
  for (const auto& connection : connections_) {
    if (!connection || connection.get() == &request || connection->direct ||
        connection->closing() || connection->route.remote != request.route.remote ||
        connection->route.local != request.route.local) {
      continue;
    }
    const Flow* founder = connection->founder;
    if (founder != nullptr && founder->peer.pool == peer && peer != id_) {
      if (id_ > peer) return true;
      abandon_attempt(*connection);
    } else if (connection->is_open() && connection->peer_pool == peer) {
      if (request.hello.known_pool != id_) return true;
      // The peer has no such connection. If it is dead, this finds out.
      connection->flags |= wire::FrameHeader::kPing;
      busy_.push_back(*connection);
    }
  }
  return false;
}

void Pool::reject(Connection& request, const wire::Answer& answer) {
  if (answer.verdict == Verdict::denied) {
    log(LogLevel::info, "%s: refused %s, which pool_allow does not admit", host_.device.name(),
        request.route.remote.text().c_str());
  }
  request.id.reject(wire::bytes_of(answer));
  take_apart(request);
}

// The caller has taken a place in the pool. Much may have changed while the request was held.
void Pool::accept(Connection& request, Time now) {
  request.counted = true;
  try {
    Receiver* target = nullptr;
    const wire::Answer answer = judge(request, target);
    if (answer.verdict != Verdict::ok) return reject(request, answer);
    request.state = Connection::State::accepted;
    request.target = request.direct ? target : nullptr;
    request.access = answer.access;
    request.since = now;
    request.due = now + 2 * patience_of(request.hello) + 1s;
    due_at(request.due);
    equip(request, request.direct ? target->pd : pd_.get(),
          std::clamp<uint32_t>(host_.device.limits().max_sge, 1, target->max_sge));
    request.start_sending(request.hello.depth, request.peer_reads, request.peer_reads);
    request.id.accept(
        {request.qp()->qp_num, request.peer_reads, request.peer_reads, wire::bytes_of(answer)});
  } catch (const std::exception& error) {
    on_fault(request, error.what(), now);
  }
}

}  // namespace verbshim
