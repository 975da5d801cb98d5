// When traffic moves to a standby and back, and what the programs see of that.

#include <future>

#include "tests/fabric/xrc_endpoint.h"
#include "tests/failover/machines.h"

namespace sim {
void PrintTo(const Personality& personality, std::ostream* out) { *out << personality.name; }
}  // namespace sim

namespace verbshim::test {
namespace {

constexpr auto kLongestGap = 3s;
constexpr const char* kMoved = "has moved to a standby path";
constexpr const char* kReturned = "has moved back to its first path";

bool standbys_are_in_use() {
  return sim::usage(kNearStandby).qps + sim::usage(kFarStandby).qps > 0;
}

struct Pair {
  explicit Pair(const Layout& layout = {}) : machines(layout) { machines.introduce(near, far); }

  // Returns how long a message took.
  std::chrono::milliseconds time(size_t length = kShort) {
    const auto start = machines.now();
    machines.deliver(near, far, length);
    return machines.now() - start;
  }
  // Sends now and then until the condition holds, and returns how long that took.
  std::chrono::milliseconds send_until(const std::function<bool()>& condition) {
    return machines.await([&] { return machines.deliver(near, far), condition(); });
  }
  void expect_unreachable() {
    near.send(far.address(), 0, kShort);
    EXPECT_EQ(machines.next_completion(near.outbox().cq()).status, IBV_WC_RETRY_EXC_ERR);
  }

  Machines machines;
  RdEndpoint near{machines.near};
  RdEndpoint far{machines.far};
};

class Moves : public testing::TestWithParam<sim::Personality> {};

TEST_P(Moves, MessagesOfEachSizeGoOnInTimeFromTheSameAddress) {
  for (const size_t length : {kShort, kLong}) {
    Pair pair({.personality = GetParam()});
    const ibv_wc before = pair.machines.deliver(pair.near, pair.far, length);
    sim::set_link(length == kShort ? kNear : kFar, false);
    EXPECT_LE(pair.time(length), kLongestGap);
    const ibv_wc after = pair.machines.deliver(pair.near, pair.far, length);
    EXPECT_EQ(std::tie(after.src_qp, after.slid, after.wc_flags),
              std::tie(before.src_qp, before.slid, before.wc_flags));
    const Inbox& inbox = pair.far.inbox();
    EXPECT_EQ(memcmp(inbox.header_of(after), inbox.header_of(before), kGrhSize), 0);
    // The other end has followed, and need not find the fault again.
    EXPECT_LT(pair.machines.await([&] { return pair.machines.deliver(pair.far, pair.near), true; }),
              1s);
  }
}

TEST_P(Moves, TrafficReturnsAfterAHoldDown) {
  const CapturedLog log;
  Pair pair({.personality = GetParam()});
  sim::set_link(kNear, false);
  const auto end = pair.machines.now() + 8s;
  pair.send_until([&] { return pair.machines.now() >= end; });
  EXPECT_EQ(log.count(kMoved), 2);
  EXPECT_EQ(log.count(kReturned), 0);
  sim::set_link(kNear, true);
  EXPECT_GE(pair.send_until([] { return !standbys_are_in_use(); }), 4s);
  pair.send_until([&] { return log.count(kReturned) == 2; });
}

INSTANTIATE_TEST_SUITE_P(, Moves,
                         testing::Values(sim::plain, sim::irdma, sim::erdma, sim::infiniband),
                         testing::PrintToStringParamName());

TEST(Standby, AFlappingLinkIsTrustedLaterEachTime) {
  Pair pair;
  std::vector<std::chrono::milliseconds> waits;
  for (int flap = 0; flap < 2; ++flap) {
    sim::set_link(kFar, false);
    pair.time();
    sim::set_link(kFar, true);
    waits.push_back(pair.send_until([] { return !standbys_are_in_use(); }));
  }
  EXPECT_GE(waits[1], 10s);
  EXPECT_GE(waits[1], waits[0] + 3s);
}

TEST(Standby, AFailedStandbyGivesWayToTheFirstPathAtOnce) {
  Pair pair;
  sim::set_link(kNear, false);
  pair.time();
  sim::set_link(kNear, true);
  sim::set_link(kFarStandby, false);
  EXPECT_LE(pair.time(), kLongestGap);
}

TEST(Standby, AnIdleOneHoldsNoQueueAndNoMemory) {
  Pair pair;
  pair.time(kLong);
  const sim::Usage used = sim::usage(kNearStandby);
  EXPECT_EQ(used.qps + used.cqs + used.mrs + used.pinned_bytes + used.cm_ids, 0);
}

TEST(Standby, OneAtOneEndIsEnoughOnOneNetwork) {
  for (const int end : {kNear, kFar}) {
    Layout layout{.one_network = true};
    (end == kNear ? layout.far : layout.near).clear();
    Pair pair(layout);
    sim::set_link(end, false);
    EXPECT_LE(pair.time(kLong), kLongestGap);
    pair.machines.deliver(pair.far, pair.near, kLong);
  }
}

TEST(Standby, AListIsTriedUntilOneWorks) {
  const CapturedLog log;
  Pair pair({.near = {{"VERBSHIM_POOL_STANDBY", "sim0, sim9, SIM2"}}});
  EXPECT_EQ(log.count("pool_standby cannot use"), 1);
  EXPECT_EQ(log.count("'sim9': there is no such device, only sim0, sim1, sim2, sim3"), 1);
  sim::set_link(kNear, false);
  EXPECT_LE(pair.time(), kLongestGap);
}

TEST(Standby, PoolAllowAppliesToItAtBothEnds) {
  for (const int end : {kNear, kFar}) {
    const ScopedEnv timeout("VERBSHIM_RD_TIMEOUT", "5s");
    Layout layout;
    (end == kNear ? layout.near : layout.far)
        .emplace_back("VERBSHIM_POOL_ALLOW", "198.18.0.1/32, 198.18.0.2/32");
    Pair pair(layout);
    sim::set_link(kNear, false);
    pair.expect_unreachable();
    EXPECT_EQ(sim::usage(kFarStandby).cqs, 0);
  }
}

TEST(Standby, AQueuePairMadeAfterTheCutFollowsItsHost) {
  Pair pair;
  sim::set_link(kNear, false);
  pair.time();
  RdEndpoint sender(pair.machines.near);
  RdEndpoint receiver(pair.machines.far);
  EXPECT_LT(pair.machines.await([&] { return pair.machines.deliver(sender, receiver), true; }), 1s);
}

TEST(Standby, ASteadyPingPongLeavesItsRawConnection) {
  const CapturedLog log;
  const ScopedEnv verbose("VERBSHIM_LOG", "info");
  Pair pair;
  for (Deadline deadline; log.count("bare messages") < 4; deadline.pause("raw connections")) {
    // Each ack rides on the next message, so no time has to pass.
    for (int round = 0; round < 300; ++round) {
      for (auto [from, to] : {std::pair(&pair.near, &pair.far), {&pair.far, &pair.near}}) {
        from->send(to->address(), 0, kShort, {.flags = 0});
        const ibv_wc wc = pair.machines.next_completion(to->inbox().cq());
        to->inbox().verify(wc, 0, kShort);
        to->inbox().post_again(to->qp(), wc);
      }
    }
  }
  sim::set_link(kFar, false);
  EXPECT_LE(pair.time(), kLongestGap);
  pair.machines.introduce(pair.far, pair.near);
}

TEST(Standby, XrcGoesOnWithMessagesAndRdma) {
  Machines machines;
  const Domain domain = private_domain(machines.far);
  XrcTarget target(machines.far, domain.get());
  const Buffer local(machines.near.pd(), kLong);
  const Buffer remote(target.pd(), kLong);
  const Qp receiver = make_receiver(domain.get());
  XrcSender sender(machines.near);
  connect_pair(sender.qp(), receiver.get());
  const auto status = [&] { return machines.next_completion(sender.outbox().cq()).status; };
  for (uint64_t id = 0; id < 4; ++id) {
    if (id == 2) sim::set_link(kNear, false);
    sender.send(target.number(), id, id % 2 == 0 ? kShort : kLong);
    ASSERT_EQ(status(), IBV_WC_SUCCESS);
    target.expect(id, id % 2 == 0 ? kShort : kLong);
  }
  fill_payload(remote.bytes(), 5);
  sender.post(target.number(), remote_access(5, IBV_WR_RDMA_READ, local.sge(), remote));
  ASSERT_EQ(status(), IBV_WC_SUCCESS);
  check_payload(local.bytes(), 5);
  EXPECT_EQ(state_of(receiver.get()), IBV_QPS_RTR);
}

TEST(Standby, ASleeperIsWokenAlthoughItsDeviceHasBeenRemoved) {
  Machines machines({.personality = {.is_removable = true}});
  const Channel channel = machines.far.make_channel();
  RdEndpoint sender(machines.near);
  RdEndpoint sleeper(machines.far, {.channel = channel.get()});
  machines.introduce(sender, sleeper);
  // The plugin cannot know that this CQ was never armed, until it has been polled dry.
  ASSERT_TRUE(stays_empty(sleeper.outbox().cq()));
  for (uint64_t id = 0; id < 4; ++id) {
    ASSERT_EQ(ibv_req_notify_cq(sleeper.inbox().cq(), 0), 0);
    auto woken = std::async(std::launch::async, [&] {
      ibv_cq* cq = nullptr;
      void* context = nullptr;
      if (ibv_get_cq_event(channel.get(), &cq, &context) == 0) ibv_ack_cq_events(cq, 1);
      return cq;
    });
    if (id == 1) sim::remove_device(kFar);
    EXPECT_EQ(woken.wait_for(20ms), std::future_status::timeout);
    sender.send(sleeper.address(), id, id == 2 ? kLong : kShort);
    EXPECT_LE(machines.await([&] { return woken.wait_for(1ms) == std::future_status::ready; }),
              kLongestGap);
    EXPECT_EQ(woken.get(), sleeper.inbox().cq());
    sleeper.expect(id, id == 2 ? kLong : kShort);
    EXPECT_EQ(machines.next_completion(sender.outbox().cq()).status, IBV_WC_SUCCESS);
  }
  machines.deliver(sleeper, sender, kLong);
}

TEST(Standby, AnAddressHandleThatTheDeviceRefusesIsMadeForAKnownPeer) {
  Pair pair;
  const ibv_gid stranger{.raw = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 198, 18, 0, 99}};
  sim::fail_call(1);
  EXPECT_THROW(static_cast<void>(pair.machines.near.route(stranger)), std::system_error);
  sim::fail_call(1);
  const Ah ah = pair.machines.near.route(pair.far.address().gid);
  EXPECT_STREQ(sim::failed_call(), "create_ah");
  post_send(pair.near.qp(), {.sge = pair.near.outbox().compose(7, kShort),
                             .ah = ah.get(),
                             .qpn = pair.far.address().qpn});
  EXPECT_EQ(pair.machines.next_completion(pair.near.outbox().cq()).status, IBV_WC_SUCCESS);
  pair.far.expect(7, kShort);
}

TEST(Standby, AnyCallMayFailDuringAMove) {
  const ScopedEnv quiet("VERBSHIM_LOG", "error");
  const uint64_t stride = getenv("TEST_INSTRUMENTED") != nullptr ? 7 : 1;
  for (uint64_t nth = 1;; nth += stride) {
    Pair pair;
    sim::set_link(kNear, false);
    pair.near.send(pair.far.address(), 0, kShort);
    sim::fail_call(nth);
    ASSERT_EQ(pair.machines.next_completion(pair.near.outbox().cq()).status, IBV_WC_SUCCESS) << nth;
    const bool has_failed = sim::failed_call() != nullptr;
    sim::fail_call(0);
    pair.far.expect(0, kShort);
    pair.time(kLong);
    if (!has_failed) break;
  }
}

}  // namespace
}  // namespace verbshim::test
