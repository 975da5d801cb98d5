#pragma once

#include <atomic>
#include <functional>
#include <vector>

#include "tests/bench/link.h"

namespace verbshim::bench {

constexpr unsigned kMostConnections = 4096;

struct Board;

// One of the two processes of a measurement. The near end sends and keeps the time. Both ends make
// the same calls in the same order, and they keep step through shared memory, never the link.
class End {
 public:
  // Runs `body` in two new processes, each on a CPU of its own. False if either fails.
  static bool run_both(const std::function<void(End&)>& body);

  [[nodiscard]] Site site() const { return site_; }
  [[nodiscard]] bool is_near() const { return site_ == Site::near; }

  // If `step` throws at either end, both ends return false, and stderr has the cause.
  bool attempt(const std::string& name, const std::function<void()>& step);

  // Returns the near end's `opinion` at both ends.
  bool agree(bool opinion);

  // Adds `count` connections, numbered from `first`.
  void connect(Link& link, unsigned first, unsigned count);

  // These two send until `seconds` have passed and `least` messages have gone, each on the
  // connection that `route` gives next. Only the near end's result means anything.
  struct Slice {
    double seconds;
    uint64_t least;
    std::function<unsigned()> route;
  };
  // One message at a time, each answered. Returns the seconds of each round trip.
  std::vector<double> ping_pong(Link& link, const Slice& slice);
  // A window of messages kept in flight. Returns messages per second, up to the last arrival.
  double stream(Link& link, const Slice& slice);
  // The far end keeps a window of messages in flight, and with `both_ways` the near end too. Each
  // takes its `connections` in turn, in whole rounds. Returns the messages per second of both.
  double exchange(Link& link, unsigned connections, double seconds, bool both_ways);

 private:
  End(Board& board, Site site) : board_(board), site_(site) {}

  // Polls until `done`, and throws if the link stalls or the other end has failed.
  void drive(Link& link, auto done);
  // These wait for the other end to come as far; the first leaves the CPU free meanwhile.
  void rest();
  void meet(Link& link);
  void send(Link& link, unsigned connection);
  void finish(Link& link);

  Board& board_;
  Site site_;
};

}  // namespace verbshim::bench
