#include "tests/failover/machines.h"

#include <algorithm>

namespace verbshim::test {
namespace {

constexpr auto kTick = 50ms;

// Time must not pass for work that only waits for a CPU.
bool is_connecting() {
  return std::ranges::any_of(other_threads(), [](const ThreadState& thread) {
    return thread.name != "verbshim" && !thread.sleeping;
  });
}

}  // namespace

Machines::Devices::Devices(const Layout& layout) {
  sim::reset(4, layout.personality);
  sim::add_to_machine(kNearStandby, kNear, layout.one_network ? 0 : 1);
  sim::add_to_machine(kFarStandby, kFar, layout.one_network ? 0 : 1);
  sim::set_faults({.keeps_packets = true});
}

Machines::Devices::~Devices() {
  EXPECT_TRUE(sim::usage() == sim::Usage{});
  EXPECT_EQ(sim::totals().cq_overflows, 0);
  sim::reset();
}

Machines::Machines(const Layout& layout)
    : devices_(layout),
      gid_("TEST_GID_INDEX", layout.personality.link == sim::Link::infiniband ? "0" : "1"),
      near(Site::near, layout.near),
      far(Site::far, layout.far) {}

std::chrono::milliseconds Machines::await(const std::function<bool()>& condition) {
  const std::chrono::milliseconds start = now_;
  for (Deadline deadline(3 * kPatienceMs); !condition(); deadline.pause("the condition")) {
    const uint64_t steps = sim::totals().steps;
    const bool was_connecting = is_connecting();
    clock_.settle();
    if (was_connecting || is_connecting() || sim::totals().steps != steps) continue;
    if (condition()) break;
    clock_.advance(kTick);
    now_ += kTick;
  }
  return now_ - start;
}

ibv_wc Machines::next_completion(ibv_cq* cq) {
  ibv_wc wc{};
  await([&] { return ibv_poll_cq(cq, 1, &wc) == 1; });
  return wc;
}

ibv_wc Machines::deliver(RdEndpoint& sender, RdEndpoint& receiver, size_t length) {
  sender.send(receiver.address(), ++messages_, length);
  require_equal("a send's status", next_completion(sender.outbox().cq()).status, IBV_WC_SUCCESS);
  return receiver.expect(messages_, length);
}

void Machines::introduce(RdEndpoint& one, RdEndpoint& other) {
  deliver(one, other);
  deliver(other, one);
}

}  // namespace verbshim::test
