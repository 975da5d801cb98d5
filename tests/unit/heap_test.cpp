// What the plugin takes from the heap, seen by replacing operator new for the whole process.

#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>

#include "tests/unit/fixture.h"
#include "tests/unit/manual_clock.h"
#include "tests/unit/swarm.h"

namespace {

std::atomic<bool> watching;
std::atomic<int64_t> allocations;
std::atomic<int64_t> live_bytes;

void* counted(void* block, const void* caller) {
  if (block == nullptr) throw std::bad_alloc();
  // The simulated device's queues grow whenever they are longer than ever before.
  if (watching && !verbshim::test::is_in_the_device(caller)) ++allocations;
  live_bytes += static_cast<int64_t>(malloc_usable_size(block));
  return block;
}

void release(void* block) {
  live_bytes -= static_cast<int64_t>(malloc_usable_size(block));
  std::free(block);
}

}  // namespace

void* operator new(size_t size) { return counted(std::malloc(size), __builtin_return_address(0)); }
void* operator new(size_t size, std::align_val_t to) {
  return counted(memalign(size_t(to), size), __builtin_return_address(0));
}
void operator delete(void* block) noexcept { release(block); }
void operator delete(void* block, size_t /*size*/) noexcept { release(block); }
void operator delete(void* block, std::align_val_t /*to*/) noexcept { release(block); }
void operator delete(void* block, size_t /*size*/, std::align_val_t /*to*/) noexcept {
  release(block);
}

namespace verbshim::test {
namespace {

int64_t allocations_once_warm(const std::function<void()>& traffic) {
  for (int round = 0; round < 300; ++round) traffic();
  allocations = 0;
  watching = true;
  for (int round = 0; round < 300; ++round) traffic();
  watching = false;
  return allocations;
}

using Heap = PluginTest;

TEST_F(Heap, PluginsAllocationsAreSeen) {
  const Device device;
  EXPECT_GT(allocations_once_warm([&] { (void)device.make_srq(1); }), 0);
}

TEST_F(Heap, SteadySrqTrafficAllocatesNothing) {
  SrqRig rig;
  rig.post(64);
  for (int i = 0; i < 4; ++i) rig.connect();
  const auto traffic = [&] {
    for (const Connection& connection : rig.connections) {
      for (int i = 0; i < 8; ++i) rig.send(connection);
      for (int i = 0; i < 8; ++i) rig.receive();
      rig.post(8);
    }
  };
  EXPECT_EQ(allocations_once_warm(traffic), 0);
}

TEST_F(Heap, SteadyRdTrafficAllocatesNothing) {
  for (const uint32_t length : {64, 20'000}) {
    const ManualClock clock;
    Swarm swarm(2, 2, length);
    const auto traffic = [&] {
      for (uint32_t i = 0; i < 16; ++i) swarm.send(i % 4, (i + 1) % 4, length);
      swarm.drain();
    };
    // Steady flows get raw connections, which other threads make and which do allocate.
    for (int round = 1; round <= 400; ++round) {
      traffic();
      if (round % 20 != 0) continue;
      Deadline deadline;
      do {
        deadline.pause("the plugin's threads to sleep");
        clock.settle();
      } while (!std::ranges::all_of(other_threads(), &ThreadState::sleeping));
    }
    EXPECT_EQ(allocations_once_warm(traffic), 0) << length << " bytes";
  }
}

// What endpoint 0 gives back when it is destroyed, after talking both ways with `peers` others
// that each have a host of their own.
int64_t kept_by_a_hub(uint32_t peers) {
  sim::reset(static_cast<int>(peers) + 1);
  Swarm swarm(peers + 1, 1);
  for (uint32_t peer = 1; peer <= peers; ++peer) {
    swarm.send(0, peer);
    swarm.send(peer, 0);
    swarm.drain();
  }
  // One RC queue pair on each host wakes its CQ.
  for (Deadline deadline; sim::usage().rc_qps > peers + 1;) deadline.pause("idle pools to empty");
  swarm.drop_address_handles();
  for (Deadline deadline; sim::usage(0).ahs != 0;) deadline.pause("datagram records to expire");
  const int64_t before = live_bytes;
  swarm.destroy(0);
  return before - live_bytes;
}

TEST_F(Heap, IdlePeerCostsAtMost256Bytes) {
  const ScopedEnv size("VERBSHIM_POOL_SIZE", "4");
  const ScopedEnv idle("VERBSHIM_POOL_IDLE", "100ms");
  const int64_t with_few = kept_by_a_hub(16);
  const int64_t each = (kept_by_a_hub(16 + 200) - with_few) / 200;
  RecordProperty("bytes_per_idle_peer", static_cast<int>(each));
  EXPECT_GT(with_few, 0);
  EXPECT_LE(each, 256);
}

}  // namespace
}  // namespace verbshim::test
