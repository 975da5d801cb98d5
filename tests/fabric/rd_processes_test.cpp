// What only separate processes can show of RD: exits, kills, forks. This one opens no device.

#include <gtest/gtest.h>
#include <sys/resource.h>

#include <cstdlib>
#include <deque>

#include "tests/fabric/processes.h"
#include "tests/fabric/rd_endpoint.h"

namespace verbshim::test {
namespace {

class RdProcesses : public testing::Test {
 protected:
  struct Board {
    Notice<Address> first;
    Notice<Address> second;
    Milestone step;
  };

  // A receiver that checks `count` messages and exits with everything still open.
  static void receive_and_exit(Notice<Address>& notice, uint64_t first, uint64_t count) {
    const Node node(Site::far);
    RdEndpoint receiver(node);
    notice.publish(receiver.address());
    for (uint64_t id = first; id != first + count; ++id) receiver.expect(id, length_of(id));
    std::exit(EXIT_SUCCESS);
  }

  Shared<Board> board_;
};

TEST_F(RdProcesses, MessagesSurviveASenderThatExitsAtOnce) {
  Child receiver([&] { receive_and_exit(board_->first, 0, 12); });
  Child sender([&] {
    const Node node(Site::near);
    RdEndpoint endpoint(node);
    for (uint64_t id = 0; id != 12; ++id) endpoint.send(board_->first.get(), id, length_of(id));
    std::exit(EXIT_SUCCESS);
  });
  EXPECT_TRUE(sender.succeeds());
  EXPECT_TRUE(receiver.succeeds());
}

TEST_F(RdProcesses, AFrozenPeerDelaysNoOtherAndTimesOut) {
  Child frozen([&] { receive_and_exit(board_->first, 0, 1); });
  static_cast<void>(board_->first.get());
  frozen.freeze();
  Child lively([&] { receive_and_exit(board_->second, 1, 8); });
  Child sender([&] {
    const Node node(Site::near, {{"VERBSHIM_RD_TIMEOUT", "5s"}});
    RdEndpoint endpoint(node);
    const Address second = board_->second.get();
    endpoint.send(board_->first.get(), 0, kShort);
    for (uint64_t id = 1; id != 9; ++id) endpoint.send(second, id, length_of(id));
    require_equal("the status", endpoint.outbox().outcome(0), IBV_WC_RETRY_EXC_ERR);
    // The lively peer has exited by now, so these were acknowledged before the time-out.
    endpoint.outbox().confirm(1, 8);
  });
  EXPECT_TRUE(lively.succeeds());
  EXPECT_TRUE(sender.succeeds());
}

TEST_F(RdProcesses, PerPeerCompletionsPassAFrozenPeer) {
  Child frozen([&] { receive_and_exit(board_->first, 0, 1); });
  static_cast<void>(board_->first.get());
  frozen.freeze();
  Child lively([&] { receive_and_exit(board_->second, 1, 15); });
  Child sender([&] {
    const Node node(Site::near, {{"VERBSHIM_RD_COMPLETIONS", "per_peer"}});
    RdEndpoint endpoint(node);
    endpoint.send(board_->first.get(), 0, length_of(0));
    for (uint64_t id = 1; id != 16; ++id) endpoint.send(board_->second.get(), id, length_of(id));
    endpoint.outbox().confirm(1, 15);
    board_->step.reach();
    endpoint.outbox().confirm(0);
  });
  board_->step.await();
  frozen.thaw();
  EXPECT_TRUE(sender.succeeds());
  EXPECT_TRUE(lively.succeeds());
  EXPECT_TRUE(frozen.succeeds());
}

TEST_F(RdProcesses, TwoHundredQueuePairsNeedFewDescriptorsAndPorts) {
  Child program([] {
    const rlimit few{128, 128};
    check(setrlimit(RLIMIT_NOFILE, &few), "setrlimit");
    const Settings ports{{"VERBSHIM_POOL_PORTS", "30000-30063"}};
    const Node far(Site::far, ports);
    std::deque<RdEndpoint> receivers;
    while (receivers.size() < 200)
      receivers.emplace_back(far, RdSpec{.depth = 1, .capacity = kShort});
    const Node near(Site::near, ports);
    RdEndpoint sender(near);
    for (uint64_t id = 0; id < 200; id += 40) sender.deliver(receivers[id], id);
  });
  EXPECT_TRUE(program.succeeds());
}

// The sender's messages earn a raw connection, on which the device alone completes them.
TEST_F(RdProcesses, SteadyFlowFillsTheReceivesOfAFrozenPeerAndThenTimesOut) {
  constexpr uint64_t kSteady = 60;
  constexpr uint64_t kReceives = 8;
  Child receiver([&] {
    const Node node(Site::far);
    RdEndpoint endpoint(node, {.depth = kReceives});
    board_->first.publish(endpoint.address());
    for (uint64_t id = 0; id != kSteady; ++id) endpoint.expect(id, kLong);
    board_->step.reach();
    board_->step.await(3);
    for (uint64_t id = kSteady; id != kSteady + kReceives / 2; ++id) endpoint.expect(id, kShort);
  });
  Child sender([&] {
    const Node node(Site::near, {{"VERBSHIM_RD_TIMEOUT", "4s"}});
    RdEndpoint endpoint(node);
    uint64_t id = 0;
    const auto outcome = [&](size_t length) {
      endpoint.send(board_->first.get(), id, length);
      return endpoint.outbox().outcome(id++);
    };
    for (; id != kSteady; sleep_ms(20)) require_equal("the status", outcome(kLong), IBV_WC_SUCCESS);
    board_->step.await(2);
    while (id != kSteady + kReceives / 2)
      require_equal("the status", outcome(kShort), IBV_WC_SUCCESS);
    while (outcome(kShort) == IBV_WC_SUCCESS)
      require_equal("a receive", id <= kSteady + kReceives, 1);
  });
  board_->step.await(1);
  receiver.freeze();
  board_->step.reach();
  EXPECT_TRUE(sender.succeeds());
  board_->step.reach();
  receiver.thaw();
  EXPECT_TRUE(receiver.succeeds());
}

TEST_F(RdProcesses, AForkedChildThatExitsLeavesItsParentsConnectionsAlone) {
  Child receiver([&] { receive_and_exit(board_->first, 0, 8); });
  Child sender([&] {
    const Node node(Site::near);
    RdEndpoint endpoint(node);
    for (uint64_t id = 0; id != 8; ++id) {
      endpoint.send(board_->first.get(), id, length_of(id));
      if (id % 4 == 1) require_equal("the child's success", Child([] {}).succeeds() ? 1 : 0, 1);
      endpoint.outbox().confirm(id);
    }
  });
  EXPECT_TRUE(sender.succeeds());
  EXPECT_TRUE(receiver.succeeds());
}

// For devices that give a number out again soon.
using RdReusedNumber = RdProcesses;

TEST_F(RdReusedNumber, NoStaleMessageReachesARestartedProcess) {
  Child sender([&] {
    const Node node(Site::near);
    RdEndpoint endpoint(node);
    board_->step.reach();
    const Address peer = board_->first.get();
    endpoint.send(peer, 0, length_of(0));
    endpoint.outbox().confirm(0);
    board_->step.await(3);
    endpoint.send(peer, 1, kShort);
    board_->step.reach();
    require_equal("the new owner's number", board_->second.get().qpn, peer.qpn);
    require_equal("the status", endpoint.outbox().outcome(1), IBV_WC_RETRY_EXC_ERR);
    endpoint.send(peer, 2, length_of(2));
    endpoint.outbox().confirm(2);
  });
  board_->step.await(1);
  Child old_owner([&] {
    const Node node(Site::far);
    RdEndpoint receiver(node);
    board_->first.publish(receiver.address());
    receiver.expect(0, length_of(0));
    sleep_ms(200);
    board_->step.reach();
    sleep_until_killed();
  });
  board_->step.await(2);
  old_owner.freeze();
  board_->step.reach();
  board_->step.await(4);
  sender.freeze();
  old_owner.kill();
  Child new_owner([&] { receive_and_exit(board_->second, 2, 1); });
  static_cast<void>(board_->second.get());
  sender.thaw();
  EXPECT_TRUE(sender.succeeds());
  EXPECT_TRUE(new_owner.succeeds());
}

}  // namespace
}  // namespace verbshim::test
