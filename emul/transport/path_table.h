#pragma once

#include "common/counters.h"
#include "emul/transport/frame_channel.h"

namespace verbshim {

// Another host, as the programs at both ends address it, and the other paths that lead there.
struct PeerHost {
  std::vector<RailPath> paths;  // The first is the programs' own, and the likeliest others follow.
  RailPath current;             // New connections take this one.
  std::vector<Ip> standbys;     // Those that the host has named, the latest last.
  bool takes_rerouted = false;  // Its pools have the standby feature.
  // What the first path would have put in a receive and its completion.
  std::array<std::byte, kGrhBytes> grh{};
  ibv_ah_attr way{};

  // The PathMonitor writes these.
  Time returned_at = Time::min();  // To the first path.
  uint8_t flaps = 0;               // Returns in a row that did not last.
  uint64_t probe = 0;              // The key of the last probe's connection.
  Time probed_at;
  bool probe_answered = false;
  Time good_since = kNever;  // Every probe from then on has been answered.

  [[nodiscard]] const RailPath& first() const { return paths.front(); }
  [[nodiscard]] bool has_moved() const { return current != first(); }
};

// Owns what a pool knows about paths other than the programs' own. It is empty unless this end or a
// peer has a standby, and its records last as long as the pool. The pool's lock guards it.
class PathTable {
 public:
  explicit PathTable(const Options& options) : options_(options) {}

  // From each address of a standby to itself. It is set once, when the pool opens.
  std::vector<RailPath> own_standbys;
  bool has_changed = false;  // Since the PathMonitor last published it.

  [[nodiscard]] const std::unordered_map<uint64_t, PeerHost>& hosts() const { return hosts_; }
  // Null unless there is more than one path between these two addresses of the programs'.
  PeerHost* find(const Route& route) { return hosts_.empty() ? nullptr : look_up(route); }
  // The host that a rerouted request is from, or null unless it has named this path itself.
  PeerHost* identify(uint64_t token, const RailPath& path);
  // Both ends work this out from the programs' addresses. Its lowest bit is zero.
  static uint64_t token_of(const Route& route);

  // A channel has opened. On the first path, it tells the peer this end's standby addresses.
  void on_open(FrameChannel& channel);
  // Returns false for a record that breaks the protocol.
  bool on_addresses(const FrameChannel& channel, const wire::StandbyAddresses& named);

  // The path for the flow's next connection.
  RailPath path_for(const TxFlow& flow);
  // Whether the flow may use a channel on this path: it has not found that one dead.
  bool suits(const TxFlow& flow, const RailPath& path);
  // If the flow would take the path that has failed, it now takes the next. Returns whether so.
  bool avoid(TxFlow& flow, const RailPath& failed);

 private:
  PeerHost* look_up(const Route& route);
  PeerHost* record_of(const FrameChannel& channel);
  void list_paths(PeerHost& host);

  const Options& options_;
  std::unordered_map<uint64_t, PeerHost> hosts_;  // By token.
};

}  // namespace verbshim
