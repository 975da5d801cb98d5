#pragma once

// The hosts and what they share. One lock, taken through `Lock`, guards the whole simulation.

#include <cerrno>
#include <functional>
#include <map>
#include <optional>

#include "tests/sim/containers.h"
#include "tests/sim/event_pipe.h"
#include "tests/sim/sim.h"

#define SIM_EXPORT extern "C" __attribute__((visibility("default")))

namespace sim {

struct Channel;
struct Qp;
struct Region;
struct Send;
using Clock = std::chrono::steady_clock;

struct Host : ibv_device {
  // What libibverbs expects behind a public device. With no sysfs entry it opens no kernel file.
  const void* driver = nullptr;
  int references = 1;
  std::array<void*, 3> list_and_sysfs{};
  uint64_t core_support = 0;

  int index = 0;
  Host* machine = this;  // The first device of its machine, which has the ports of all.
  int network_number = 0;
  bool link_up = true;
  bool is_removed = false;
  bool holds_connects = false;
  uint32_t next_qp_number = 0;
  int64_t rc_qp_limit = 0;
  uint8_t next_key_tag = 0;
  std::map<uint32_t, Qp*> qps;
  Handles<Region*> keys;
  Usage usage;
  std::vector<Channel*> channels;
  std::vector<void*> contexts;        // Shows leak checkers the start of each open one.
  ibv_context* cm_context = nullptr;  // Opened at first need and kept, as librdmacm does.
};

// A request that was on a link when that went down.
struct Straggler {
  Host* from;
  Host* to;
  uint32_t sender;
  uint32_t receiver;
  uint32_t psn;
  std::shared_ptr<Send> send;
  std::vector<uint8_t> payload;
};

struct Network {
  std::vector<Host*> hosts;  // Never shrinks: programs keep pointers to devices.
  uint64_t resets = 0;       // What was on its way at a reset never arrives.
  int offered = 0;
  Personality personality;
  Faults faults;
  uint64_t random_state = 1;
  uint64_t calls_until_failure = 0;
  uint64_t releases_until_failure = 0;
  const char* failed_call = nullptr;
  uint64_t locked_limit = UINT64_MAX;
  uint64_t locked = 0;
  Totals totals;
  std::vector<Qp*> runnable;
  std::vector<std::pair<ibv_gid, Qp*>> multicast;
  std::multimap<uint64_t, std::pair<int, bool>> link_changes;  // By step: a device, and up.
  std::vector<Straggler> stragglers;
};

Network& network();
inline bool is_iwarp() { return network().personality.link == Link::iwarp; }
inline bool is_infiniband() { return network().personality.link == Link::infiniband; }

// Work that became possible while the lock was held is done before it is released.
class Lock {
 public:
  Lock();
  explicit Lock(ibv_context* used);
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock();
};

// The host whose device this thread last used.
Host& current_host();
inline Host& host_of(ibv_context* context) { return *static_cast<Host*>(context->device); }
Host* find_host(in_addr ip);
Host* find_host(const ibv_gid& gid);
Host* find_host(const Host& from, const ibv_ah_attr& path);
// On InfiniBand, where `from` must send for `to`: its LID, or that of the router to its subnet.
uint16_t next_hop(const Host& from, const Host& to);
inline uint16_t lid_of(const Host& host) { return host.index + 1; }
ibv_gid gid_of(const Host& host, int index);
inline bool reachable(const Host& from, const Host& to) {
  return &from == &to || (from.link_up && to.link_up && from.network_number == to.network_number);
}
// Makes the changes of links that are due.
void count_step();

// Counts a call for fail_call. Sets errno if this is the one.
bool fails(const char* call);
// The same for fail_release.
bool release_fails(const char* call);
uint64_t random_below(uint64_t bound);
bool chance(double probability);
Clock::duration random_delay();

inline std::nullptr_t refuse(int error) {
  errno = error;
  return nullptr;
}

// Actions run under the lock, on a polling thread or on one that starts with the first timer.
using Timers = std::multimap<Clock::time_point, std::function<void()>>;
Timers::iterator after(Clock::duration delay, std::function<void()> action);
void cancel(std::optional<Timers::iterator>& timer);
void run_due_timers();

}  // namespace sim
