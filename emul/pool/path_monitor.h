#pragma once

#include "emul/cm/listeners.h"
#include "emul/pool/connection_cache.h"

namespace verbshim {

// Decides which path each peer host is on. Flows try other paths by themselves, and the host moves
// once a connection has opened on one. It moves back when the first path has answered every probe
// for a hold-down time. Its state is in each PeerHost, and the pool's lock guards that.
class PathMonitor : PoolPart {
 public:
  explicit PathMonitor(const PoolPart& pool) : PoolPart(pool) {}

  void run(CmChannel& channel, Time now);
  // A step for an event of a probe's.
  void on_event(Connection& probe, const CmEvent& event);

 private:
  void on_open(const Connection& connection, Time now);
  void move(PeerHost& host, const RailPath& to, Time now);
  void leave_other_paths(const PeerHost& host, bool has_failed);
  void watch_first_path(PeerHost& host, CmChannel& channel, Time now);
  void start_probe(PeerHost& host, CmChannel& channel, Time now);
  void send_probe(Connection& probe);
  void publish();

  PathTable& table_ = transport_.paths;
};

}  // namespace verbshim
