#include "emul/transport/path_table.h"

namespace verbshim {
namespace {

constexpr size_t kMaxHosts = 1 << 16;
// The processes of one host may name different standbys.
constexpr size_t kMaxStandbysOfAHost = 2 * wire::StandbyAddresses::kMax;

// Whether a connection could join `address` to the ends of this route.
bool is_of_its_kind(const Ip& address, const Route& route) {
  return route.is_infiniband || (address.is_v4() == route.local.is_v4() &&
                                 address.is_link_local() == route.local.is_link_local());
}

int common_prefix_bits(const Route& route) {
  int bits = 0;
  for (size_t i = 0; i < route.local.bytes.size() && bits % 8 == 0 && bits / 8 == int(i); ++i) {
    bits += std::countl_zero(static_cast<uint8_t>(route.local.bytes[i] ^ route.remote.bytes[i]));
  }
  return bits;
}

}  // namespace

// This is part of the wire format.
uint64_t PathTable::token_of(const Route& route) {
  const auto term = [](const Ip& address) {
    constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
    const auto halves = std::bit_cast<std::array<uint64_t, 2>>(address.bytes);
    const uint64_t mixed = halves[0] * kOdd + halves[1];
    return (mixed ^ mixed >> 32) * kOdd;
  };
  return (term(route.local) + term(route.remote)) << 1;
}

PeerHost* PathTable::look_up(const Route& route) {
  const auto found = hosts_.find(token_of(route));
  return found != hosts_.end() && found->second.paths.size() > 1 &&
                 found->second.first().route.has_ends_of(route)
             ? &found->second
             : nullptr;
}

PeerHost* PathTable::identify(uint64_t token, const RailPath& path) {
  const auto found = hosts_.find(token);
  return found != hosts_.end() && std::ranges::count(found->second.paths, path) != 0
             ? &found->second
             : nullptr;
}

// Returns null if there is no room for it, or if another host has its token.
PeerHost* PathTable::record_of(const FrameChannel& channel) {
  const uint64_t token = token_of(channel.route);
  if (!hosts_.contains(token)) {
    if (hosts_.size() == kMaxHosts) return nullptr;
    PeerHost fresh;
    fresh.paths = {fresh.current = channel.path};
    hosts_.emplace(token, std::move(fresh));
  }
  PeerHost& host = hosts_.at(token);
  if (host.first() != channel.path) return nullptr;
  host.takes_rerouted = host.takes_rerouted || (channel.features & wire::kStandby) != 0;
  host.grh = channel.grh;
  host.way = channel.way;
  return &host;
}

// A path between two standbys avoids a fault at either end, and addresses that are alike are the
// likeliest to share a network.
void PathTable::list_paths(PeerHost& host) {
  const RailPath first = host.first();
  std::vector<RailPath> locals{first};
  std::ranges::copy_if(own_standbys, std::back_inserter(locals), [&](const RailPath& own) {
    return is_of_its_kind(own.route.local, first.route);
  });
  std::vector<RailPath> paths;
  for (RailPath path : locals) {
    path.route.remote = first.route.remote;
    paths.push_back(path);
    for (const Ip& standby : host.standbys) {
      path.route.remote = standby;
      paths.push_back(path);
    }
  }
  std::stable_sort(paths.begin() + 1, paths.end(), [&](const RailPath& a, const RailPath& b) {
    const auto rank = [&](const RailPath& path) {
      return std::pair(path.rail != 0 && path.route.remote != first.route.remote,
                       common_prefix_bits(path.route));
    };
    return rank(a) > rank(b);
  });
  has_changed = has_changed || paths != host.paths;
  host.paths = std::move(paths);
}

void PathTable::on_open(FrameChannel& channel) {
  if (own_standbys.empty() || channel.is_rerouted() || channel.raw) return;
  PeerHost* host = record_of(channel);
  if (host == nullptr) return;
  if (host->paths.size() == 1) list_paths(*host);
  if ((channel.features & wire::kStandby) == 0) return;
  wire::StandbyAddresses named{};
  for (const RailPath& own : own_standbys) {
    if (named.count == wire::StandbyAddresses::kMax) break;
    if (is_of_its_kind(own.route.local, channel.route))
      named.addresses[named.count++] = own.route.local.bytes;
  }
  channel.add_extension(wire::Kind::standby_addresses, named);
}

// Only a host's own address may speak for it, or one peer could pose as another.
bool PathTable::on_addresses(const FrameChannel& channel, const wire::StandbyAddresses& named) {
  if (named.count > wire::StandbyAddresses::kMax) return false;
  PeerHost* host = channel.is_rerouted() ? nullptr : record_of(channel);
  if (host == nullptr) return true;
  for (const auto& bytes : std::span(named.addresses).first(named.count)) {
    const Ip address{bytes};
    if (!address.is_unicast() || !is_of_its_kind(address, channel.route) ||
        address == channel.route.remote || std::ranges::count(host->standbys, address) != 0) {
      continue;
    }
    if (!is_allowed(options_, address)) {
      log(LogLevel::info, "%s: the standby of %s is at %s, which pool_allow does not admit",
          channel.ring.device().name(), channel.route.remote.text().c_str(),
          address.text().c_str());
      continue;
    }
    if (host->standbys.size() == kMaxStandbysOfAHost) host->standbys.erase(host->standbys.begin());
    host->standbys.push_back(address);
    list_paths(*host);
  }
  return true;
}

RailPath PathTable::path_for(const TxFlow& flow) {
  const PeerHost* host = find(flow.path().route);
  if (host == nullptr) return {.rail = 0, .route = flow.path().route};
  return flow.next_path.value_or(host->current);
}

bool PathTable::suits(const TxFlow& flow, const RailPath& path) {
  if (!flow.next_path || *flow.next_path == path) return true;
  const PeerHost* host = find(flow.path().route);
  return host == nullptr || path != host->current;
}

bool PathTable::avoid(TxFlow& flow, const RailPath& failed) {
  const PeerHost* host = find(flow.path().route);
  if (host == nullptr || path_for(flow) != failed) return false;
  const auto found = std::ranges::find(host->paths, failed);
  flow.next_path = host->paths.end() - found > 1 ? found[1] : host->first();
  flow.silences_on_path = flow.absent_ports = 0;
  return true;
}

}  // namespace verbshim
