#include <future>

#include "tests/unit/pool/mock_peer.h"

namespace verbshim::test {
namespace {

using PoolSlots = PoolTest;

TEST_F(PoolSlots, NewcomerToAFullPoolEvictsOneConnectionOfAnotherContext) {
  constexpr int kSlots = 24;
  const ManualClock clock;
  const Datagrams hub(1);
  const ScopedEnv pool("VERBSHIM_POOL_SIZE", std::to_string(kSlots));
  std::deque<Datagrams> contexts;
  for (int i = 0; i <= kSlots; ++i) contexts.emplace_back(0);
  const int64_t beside_the_pool = sim::usage(0).rc_qps;
  for (const Datagrams& context : contexts) {
    // The thread takes over from a program that has not polled for two ticks.
    for (int ticks = 0; ticks < 3; ++ticks) clock.advance(100ms);
    const int64_t regions = sim::usage(0).mrs;
    auto status = std::async(std::launch::async,
                             [&] { return context.send_to(hub, route_to(hub.node.device.gid())); });
    if (&context == &contexts.back()) {
      for (Deadline deadline; sim::usage(0).mrs >= regions;) deadline.pause("an eviction");
      // The newcomer looks for a free slot on a timer.
      while (status.wait_for(50ms) != std::future_status::ready) clock.advance(5ms);
    }
    ASSERT_EQ(status.get(), IBV_WC_SUCCESS);
  }
  clock.settle();
  EXPECT_EQ(sim::usage(0).rc_qps - beside_the_pool, kSlots);
}

TEST_F(PoolSlots, RequestThatGetsNoSlotInTimeIsToldThatThePoolIsBusy) {
  const ScopedEnv pool("VERBSHIM_POOL_SIZE", "1");
  MockPeer peer;
  peer.connect(peer.hello());
  const Device device("sim0");
  const MockLink link(device);
  CmPeer second(0, RDMA_PS_IB);
  wire::Hello hello = peer.hello();
  hello.pool = MockPeer::kPool + 1;
  second.request(link.qp(), 1, 20480 + hello.target % 4, encoded(hello));
  peer.clock.settle();
  EXPECT_FALSE(second.has_event());
  peer.clock.advance(hello.timeout_ms * 1ms / 2);
  const Bytes reply = second.next_event().data;
  EXPECT_EQ(wire::parse<wire::Answer>(std::as_bytes(std::span(reply))).value().status,
            wire::Status::busy);
}

}  // namespace
}  // namespace verbshim::test
