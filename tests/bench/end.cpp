#include "tests/bench/end.h"

#include <sched.h>

#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <utility>

#include "tests/fabric/processes.h"

namespace verbshim::bench {

struct Board {
  struct alignas(64) Half {
    std::atomic<uint64_t> received;
    std::atomic<uint64_t> sent;
    std::atomic<bool> has_sent_all;
    alignas(64) std::atomic<uint64_t> meetings;
    std::atomic<uint64_t> roll_calls;
    std::array<Card, kMostConnections> cards;
  };

  Half& own(Site site) { return halves[site == Site::near ? 0 : 1]; }
  Half& other(Site site) { return halves[site == Site::near ? 1 : 0]; }

  std::array<Half, 2> halves;
  std::atomic<bool> failed;
  std::atomic<bool> opinion;
};

namespace {

// Covers the other end's making thousands of queue pairs on an emulated machine.
constexpr int kSetUpMs = 120'000;
constexpr double kStallSeconds = 20;

struct OtherEndFailed {};

// The idle class lets a software device's kernel workers run the moment they wake.
void take_cpu(Site site) {
  cpu_set_t allowed;
  check(sched_getaffinity(0, sizeof allowed, &allowed), "sched_getaffinity");
  if (CPU_COUNT(&allowed) < 2) throw std::runtime_error("two CPUs are needed");
  int cpu = 0;
  while (!CPU_ISSET(cpu, &allowed)) ++cpu;
  while (site == Site::far && !CPU_ISSET(++cpu, &allowed)) {
  }
  CPU_ZERO(&allowed);
  CPU_SET(cpu, &allowed);
  check(sched_setaffinity(0, sizeof allowed, &allowed), "sched_setaffinity");
  const sched_param none{};
  check(sched_setscheduler(0, SCHED_IDLE, &none), "sched_setscheduler");
}

}  // namespace

bool End::run_both(const std::function<void(End&)>& body) {
  const Shared<Board> board;
  const auto run = [&](Site site) {
    take_cpu(site);
    End end(*board, site);
    body(end);
  };
  Child near([&] { run(Site::near); });
  Child far([&] { run(Site::far); });
  return near.succeeds() && far.succeeds();
}

bool End::attempt(const std::string& name, const std::function<void()>& step) {
  const auto roll_call = [&] {
    const uint64_t count = ++board_.own(site_).roll_calls;
    for (Deadline deadline(kSetUpMs); board_.other(site_).roll_calls < count;) {
      deadline.pause("the other end");
    }
  };
  try {
    step();
  } catch (const OtherEndFailed&) {
  } catch (const std::exception& error) {
    if (!board_.failed.exchange(true)) std::fprintf(stderr, "%s: %s\n", name.c_str(), error.what());
  }
  roll_call();
  const bool failed = board_.failed;
  board_.own(site_).meetings = 0;
  roll_call();
  if (failed) {
    board_.failed = false;
    roll_call();
  }
  return !failed;
}

bool End::agree(bool opinion) {
  if (is_near()) board_.opinion = opinion;
  rest();
  const bool agreed = board_.opinion;
  rest();
  return agreed;
}

void End::drive(Link& link, auto done) {
  constexpr unsigned kPollsPerLook = 1024;
  double deadline = 0;
  uint64_t arrivals = 0;
  for (uint64_t polls = 1; !done(); ++polls) {
    link.poll();
    if (polls % kPollsPerLook != 0) continue;
    if (board_.failed) throw OtherEndFailed();
    const bool moved = std::exchange(arrivals, link.received()) != link.received();
    if (moved || polls == kPollsPerLook) deadline = monotonic_seconds() + kStallSeconds;
    if (monotonic_seconds() > deadline) throw std::runtime_error("nothing moves");
  }
}

void End::rest() {
  const uint64_t count = ++board_.own(site_).meetings;
  for (Deadline deadline(kSetUpMs); board_.other(site_).meetings < count;) {
    if (board_.failed && board_.other(site_).meetings < count) throw OtherEndFailed();
    deadline.pause("the other end");
  }
}

void End::meet(Link& link) {
  const uint64_t count = ++board_.own(site_).meetings;
  drive(link, [&] { return board_.other(site_).meetings >= count; });
}

void End::connect(Link& link, unsigned first, unsigned count) {
  for (unsigned i = 0; i < count; ++i) board_.own(site_).cards.at(i) = link.offer();
  rest();
  for (unsigned i = 0; i < count; ++i) link.accept(first + i, board_.other(site_).cards[i]);
  rest();
}

void End::send(Link& link, unsigned connection) {
  drive(link, [&] { return link.send(connection); });
}

// Links with their own acknowledgements need both ends polled until neither has a send open.
void End::finish(Link& link) {
  drive(link, [&] { return !link.is_sending(); });
  meet(link);
}

std::vector<double> End::ping_pong(Link& link, const Slice& slice) {
  std::vector<double> trips;
  uint64_t answered = link.received();
  const auto arrived = [&] { return link.received() > answered; };
  meet(link);
  if (is_near()) {
    double now = monotonic_seconds();
    for (const double stop = now + slice.seconds; now < stop || trips.size() < slice.least;) {
      send(link, slice.route());
      drive(link, arrived);
      ++answered;
      const double then = std::exchange(now, monotonic_seconds());
      trips.push_back(now - then);
    }
  } else {
    const uint64_t meetings = board_.own(site_).meetings;
    for (;; ++answered) {
      drive(link, [&] { return arrived() || board_.other(site_).meetings > meetings; });
      if (!arrived()) break;
      send(link, slice.route());
    }
  }
  finish(link);
  return trips;
}

double End::stream(Link& link, const Slice& slice) {
  std::atomic<uint64_t>& arrivals = board_.own(Site::far).received;
  const uint64_t first = is_near() ? link.sent() : link.received();
  if (!is_near()) arrivals = 0;
  meet(link);
  if (!is_near()) {
    const uint64_t meetings = board_.own(site_).meetings;
    drive(link, [&] {
      const uint64_t count = link.received() - first;
      if (count != arrivals.load(std::memory_order_relaxed)) arrivals = count;
      return board_.other(site_).meetings > meetings;
    });
    finish(link);
    return 0;
  }

  constexpr unsigned kSendsPerLook = 16;
  const double start = monotonic_seconds();
  const auto count = [&] { return link.sent() - first; };
  do {
    for (unsigned i = 0; i < std::min(kSendsPerLook, link.window()); ++i) {
      drive(link, [&] { return count() - arrivals < link.window(); });
      send(link, slice.route());
    }
  } while (count() < slice.least || monotonic_seconds() < start + slice.seconds);
  drive(link, [&] { return arrivals == count(); });
  const double seconds = monotonic_seconds() - start;
  finish(link);
  return static_cast<double>(count()) / seconds;
}

double End::exchange(Link& link, unsigned connections, double seconds, bool both_ways) {
  Board::Half& own = board_.own(site_);
  const Board::Half& other = board_.other(site_);
  own.received = own.sent = 0;
  own.has_sent_all = false;
  const uint64_t received_before = link.received();
  meet(link);

  uint64_t awaited = 0;
  const auto until = [&](auto done) {
    drive(link, [&] {
      own.received = link.received() - received_before;
      for (; awaited != other.sent; ++awaited) link.await(awaited % connections);
      return done();
    });
  };
  const double start = monotonic_seconds();
  while ((both_ways || !is_near()) && (own.sent == 0 || monotonic_seconds() < start + seconds)) {
    for (unsigned connection = 0; connection < connections; ++connection, ++own.sent) {
      until([&] { return own.sent - other.received < link.window() && link.send(connection); });
    }
  }
  own.has_sent_all = true;
  until([&] {
    return other.has_sent_all && own.received == other.sent && other.received == own.sent;
  });
  const double rate = static_cast<double>(own.sent + other.sent) / (monotonic_seconds() - start);
  finish(link);
  return rate;
}

}  // namespace verbshim::bench
