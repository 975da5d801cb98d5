#include <future>

#include "tests/unit/pool/mock_peer.h"
#include "tests/unit/swarm.h"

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
    auto status = std::async(std::launch::async,
                             [&] { return context.send_to(hub, route_to(hub.node.device.gid())); });
    if (&context == &contexts.back()) {
      for (Deadline deadline; sim::usage(0).rc_qps - beside_the_pool >= kSlots &&
                              status.wait_for(0ms) != std::future_status::ready;) {
        deadline.pause("an eviction");
      }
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

// The parameter says whether the silent peers send the first frame, which opens their connections.
class PoolOfSilentPeers : public PoolTest, public testing::WithParamInterface<bool> {};

TEST_P(PoolOfSilentPeers, MakeWayForANewcomerAndLeaveABusyFlowAlone) {
  constexpr int kSlots = 8;
  const ScopedEnv ports("VERBSHIM_POOL_PORTS", "20480-20483");
  const ScopedEnv pool("VERBSHIM_POOL_SIZE", std::to_string(kSlots));
  sim::reset(4);
  const ManualClock clock;
  Swarm swarm(3, 1);
  const auto carry = [&] {
    swarm.send(1, 0);
    swarm.drain();
  };
  carry();

  const Device mock("sim3");
  struct Silent {
    MockLink link;
    CmPeer cm{3, RDMA_PS_IB};
    explicit Silent(const Device& device) : link(device) {}
  };
  std::deque<Silent> peers;
  const uint32_t target = swarm.qp(0)->qp_num;
  for (uint64_t id = 1; id <= 3 * kSlots; ++id) {
    Silent& peer = peers.emplace_back(mock);
    peer.cm.request(peer.link.qp(), 0, 20480 + target % 4,
                    encoded(wire::Hello{.pool = id,
                                        .source_incarnation = id,
                                        .source = 100 + uint32_t(id),
                                        .target = target,
                                        .timeout_ms = 4000,
                                        .depth = MockLink::kDepth}));
    peer.link.post_receives();
  }
  swarm.send(2, 0);
  const uint64_t before = swarm.received();
  uint64_t carried = 0;
  for (; swarm.received() == before + carried; ++carried) {
    ASSERT_LT(carried, 500) << "the newcomer has waited for a second";
    for (Silent& peer : peers) {
      if (!GetParam() || !peer.cm.has_event() ||
          peer.cm.next_event().type != RDMA_CM_EVENT_CONNECT_RESPONSE)
        continue;
      // The pool may hang up at any moment.
      if (error_of([&] { peer.cm.establish(peer.link.qp()); }) == 0)
        peer.link.send(peer.link.header(0));
    }
    // Time stands still meanwhile, so this would not end if the flow had lost its connection.
    swarm.send(1, 0);
    for (Deadline deadline; swarm.received() <= before + carried; deadline.pause("the busy flow"))
      swarm.poll();
    clock.advance(2ms);
    swarm.poll();
  }
  swarm.drain();
}

INSTANTIATE_TEST_SUITE_P(, PoolOfSilentPeers, testing::Bool());

}  // namespace
}  // namespace verbshim::test
