#pragma once

#include <gtest/gtest.h>

#include <functional>

#include "tests/fabric/rd_endpoint.h"
#include "tests/sim/sim.h"
#include "tests/support/captured_log.h"
#include "tests/unit/manual_clock.h"

namespace verbshim::test {

using namespace std::chrono_literals;

// The programs' devices, and the standby in the machine of each.
constexpr int kNear = 0;
constexpr int kFar = 1;
constexpr int kNearStandby = 2;
constexpr int kFarStandby = 3;

struct Layout {
  sim::Personality personality = sim::plain;
  bool one_network = false;  // Otherwise the standbys reach only each other.
  Settings near = {{"VERBSHIM_POOL_STANDBY", "sim2"}};
  Settings far = {{"VERBSHIM_POOL_STANDBY", "sim3"}};
};

// Two machines with two devices each, and a context on the first of each. The plugin's time moves
// only while a test waits. It fails the test if anything is left behind.
class Machines {
  struct Devices {
    explicit Devices(const Layout& layout);
    ~Devices();
  };

  const Devices devices_;
  // On a manual clock a time-out would never end a wait for a peer that is out of reach.
  const ScopedEnv linger_{"VERBSHIM_RD_LINGER", "0ms"};
  const ScopedEnv gid_;
  const ManualClock clock_;

 public:
  explicit Machines(const Layout& layout = {});

  // Moves the time on until the condition holds, and returns how far. Throws if it never does.
  std::chrono::milliseconds await(const std::function<bool()>& condition);
  ibv_wc next_completion(ibv_cq* cq);
  // One checked message. Returns the receiver's completion.
  ibv_wc deliver(RdEndpoint& sender, RdEndpoint& receiver, size_t length = kShort);
  // After this, each end knows the other's standby.
  void introduce(RdEndpoint& one, RdEndpoint& other);
  [[nodiscard]] std::chrono::milliseconds now() const { return now_; }

  const Node near;
  const Node far;

 private:
  std::chrono::milliseconds now_{};
  uint64_t messages_ = 0;
};

}  // namespace verbshim::test
