#include "tests/sim/network.h"

#include <arpa/inet.h>
#include <pthread.h>

#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "tests/sim/objects.h"

namespace sim {
namespace {

constexpr uint32_t first_address = 0xc6120001;  // 198.18.0.1, in the range kept for benchmarks.

struct Scheduler {
  std::mutex mutex;
  std::condition_variable changed;
  Timers timers;
  std::optional<pthread_t> thread;
  bool stopping = false;
};

// Never destroyed: the plugin may use the device until the process has gone.
Scheduler& scheduler() {
  static auto* const instance = [] {
    pthread_atfork([] { scheduler().mutex.lock(); }, [] { scheduler().mutex.unlock(); },
                   [] {
                     scheduler().thread.reset();
                     new (&scheduler().changed) std::condition_variable;
                     scheduler().mutex.unlock();
                   });
    return new Scheduler;
  }();
  return *instance;
}

thread_local Host* last_used = nullptr;
bool is_in_removed_device = false;  // Under the lock: a verb of such a device holds it.

void* keep_time(void* /*unused*/) {
  Scheduler& self = scheduler();
  std::unique_lock lock(self.mutex);
  while (!self.stopping) {
    if (self.timers.empty()) {
      self.changed.wait(lock);
    } else {
      self.changed.wait_until(lock, Clock::time_point(self.timers.begin()->first));
    }
    run_due_timers();
  }
  return nullptr;
}

void start_thread() {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t& thread = scheduler().thread.emplace();
  if (pthread_create(&thread, nullptr, keep_time, nullptr) != 0) die("cannot start a thread");
  pthread_setname_np(thread, "sim-timers");
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

// Leak checkers report a thread that outlives the program.
[[gnu::destructor]] void stop_thread() {
  Scheduler& self = scheduler();
  std::unique_lock lock(self.mutex);
  self.stopping = true;
  const auto thread = std::exchange(self.thread, std::nullopt);
  self.changed.notify_one();
  lock.unlock();
  if (thread) pthread_join(*thread, nullptr);
}

Host* host_at(uint32_t index) {
  return index < static_cast<uint32_t>(network().offered) ? network().hosts[index] : nullptr;
}

}  // namespace

Network& network() {
  static auto* const instance = new Network;
  return *instance;
}

Lock::Lock() { scheduler().mutex.lock(); }

Lock::Lock(ibv_context* used) : Lock() {
  last_used = &host_of(used);
  is_in_removed_device = last_used->is_removed;
}

Lock::~Lock() {
  is_in_removed_device = false;
  run_queue_pairs();
  scheduler().mutex.unlock();
}

Host& current_host() { return last_used != nullptr ? *last_used : *network().hosts.at(0); }

in_addr address(int device) { return {htonl(first_address + device)}; }

Host* find_host(in_addr ip) { return host_at(ntohl(ip.s_addr) - first_address); }

uint16_t next_hop(const Host& from, const Host& to) {
  constexpr uint16_t first_router = 0x8000;
  const bool leaves = network().personality.is_routed && from.index % 2 != to.index % 2;
  return leaves ? first_router + to.index % 2 : lid_of(to);
}

Host* find_host(const Host& from, const ibv_ah_attr& path) {
  Host* host = path.is_global != 0 ? find_host(path.grh.dgid) : host_at(path.dlid - 1U);
  const bool is_misrouted =
      host != nullptr && network().personality.is_routed && path.dlid != next_hop(from, *host);
  return is_misrouted ? nullptr : host;
}

Host* find_host(const ibv_gid& gid) {
  in_addr ip{};
  std::memcpy(&ip, &gid.raw[12], sizeof ip);
  Host* host = find_host(ip);
  if (host == nullptr) return nullptr;
  const ibv_gid own = gid_of(*host, gid.raw[0] == 0 ? 1 : 0);
  return std::memcmp(&own, &gid, sizeof gid) == 0 ? host : nullptr;
}

// GID 0 is link-local and GID 1 the mapped IPv4 address. On iWARP both are the latter: a MAC
// address would send the plugin to the real host's neighbour table.
ibv_gid gid_of(const Host& host, int index) {
  ibv_gid gid{};
  const in_addr ip = address(host.index);
  if (network().personality.is_routed) {
    gid.raw[0] = 0xfe;
    gid.raw[1] = 0xc0;
    gid.raw[7] = 1 + host.index % 2;
  } else if (index == 0 && !is_iwarp()) {
    gid.raw[0] = 0xfe;
    gid.raw[1] = 0x80;
  } else {
    gid.raw[10] = gid.raw[11] = 0xff;
  }
  std::memcpy(&gid.raw[12], &ip, sizeof ip);
  return gid;
}

static bool count_down(uint64_t& left, const char* call, int error) {
  if (left == 0 || --left != 0) return false;
  network().failed_call = call;
  errno = error;
  return true;
}

bool fails(const char* call) {
  // Posting writes to memory, and never enters the kernel.
  if (is_in_removed_device && std::strstr(call, "post") == nullptr) return errno = EIO, true;
  return count_down(network().calls_until_failure, call, ENOMEM);
}

bool release_fails(const char* call) {
  return count_down(network().releases_until_failure, call, EIO);
}

uint64_t random_below(uint64_t bound) {
  uint64_t& state = network().random_state;
  state = state * 6364136223846793005U + 1442695040888963407U;
  return (state >> 32) % bound;
}

bool chance(double probability) {
  constexpr uint64_t steps = 1 << 24;
  return probability > 0 && static_cast<double>(random_below(steps)) < probability * steps;
}

Clock::duration random_delay() {
  return std::chrono::microseconds(random_below(network().faults.max_delay.count() + 1));
}

Timers::iterator after(Clock::duration delay, std::function<void()> action) {
  Scheduler& self = scheduler();
  if (!self.thread && !self.stopping) start_thread();
  const auto timer = self.timers.emplace(Clock::now() + delay, std::move(action));
  if (timer == self.timers.begin()) self.changed.notify_one();
  return timer;
}

void cancel(std::optional<Timers::iterator>& timer) {
  if (timer) scheduler().timers.erase(*timer);
  timer.reset();
}

void run_due_timers() {
  Timers& timers = scheduler().timers;
  if (timers.empty()) return;
  const auto now = Clock::now();
  while (!timers.empty() && timers.begin()->first <= now) {
    timers.extract(timers.begin()).mapped()();
    run_queue_pairs();
  }
}

}  // namespace sim
