// What the pool adds to datagrams: waiting, sharing connections, failures, and peers without it.

#include <gtest/gtest.h>

#include <deque>
#include <future>
#include <optional>
#include <utility>

#include "tests/fabric/rd_endpoint.h"
#include "tests/support/captured_log.h"

namespace verbshim::test {
namespace {

// The plugin's `info` messages, from this object's creation on.
class Transcript {
 public:
  // How many connections were reported since the last call.
  size_t new_connections() {
    const size_t before = std::exchange(connections_, log_.count("connected to"));
    return connections_ - before;
  }

 private:
  ScopedEnv level_{"VERBSHIM_LOG", "info"};
  CapturedLog log_;
  size_t connections_ = 0;
};

class RdDelivery : public testing::Test {
 protected:
  // Sends until nothing more completes, and returns how many were posted.
  static uint64_t send_until_stalled(RdEndpoint& sender, const Address& peer, size_t length,
                                     uint64_t& completed) {
    constexpr uint64_t kUnbounded = 20'000;
    constexpr int kStallMs = 400;
    uint64_t posted = 0;
    do {
      while (posted - completed != RdSpec{}.depth) sender.send(peer, posted++, length);
      const auto wc = try_completion(sender.outbox().cq(), kStallMs);
      if (!wc) break;
      EXPECT_EQ(wc->status, IBV_WC_SUCCESS);
    } while (++completed != kUnbounded);
    EXPECT_LT(completed, kUnbounded);
    return posted;
  }

  static void expect_unreachable(RdEndpoint& sender, const Address& peer) {
    for (const size_t length : {kShort, kLong}) sender.send(peer, length, length);
    EXPECT_EQ(sender.outbox().outcome(kShort), IBV_WC_RETRY_EXC_ERR);
    EXPECT_EQ(sender.outbox().outcome(kLong), IBV_WC_RETRY_EXC_ERR);
  }

  Node near_{Site::near, {{"VERBSHIM_RD_TIMEOUT", "10s"}}};
  Node far_{Site::far};
};

TEST_F(RdDelivery, ASenderWaitsForReceivesAndLosesNothing) {
  RdEndpoint sender(near_);
  RdEndpoint receiver(far_, {.receiving = false});
  uint64_t completed = 0;
  const uint64_t posted = send_until_stalled(sender, receiver.address(), 4000, completed);
  receiver.post_receives(1);
  for (uint64_t id = 0; id != posted; ++id) receiver.expect(id, 4000);
  sender.outbox().confirm(completed, posted - completed);
}

TEST_F(RdDelivery, AStalledFlowDelaysNoOtherOnItsConnection) {
  for (const size_t length : {kShort, kLong}) {
    RdEndpoint blocked(near_);
    RdEndpoint other(near_);
    RdEndpoint slow(far_, {.receiving = false});
    RdEndpoint quick(far_);
    uint64_t completed = 0;
    send_until_stalled(blocked, slow.address(), length, completed);
    for (uint64_t id = 0; id != 40; ++id) other.deliver(quick, id, id % 20 == 10 ? kLong : kShort);
    quick.deliver(blocked, 1);
    slow.deliver(other, 2);
    set_state(blocked.qp(), IBV_QPS_RESET);
  }
}

TEST_F(RdDelivery, AStalledPeerDelaysNoOtherPeerOfTheSameSender) {
  RdEndpoint sender(near_);
  RdEndpoint slow(far_, {.receiving = false});
  RdEndpoint quick(far_);
  for (uint64_t id = 0; id != 12; ++id) {
    sender.send(id % 2 == 0 ? slow.address() : quick.address(), id, id % 3 == 0 ? kLong : kShort);
  }
  for (uint64_t id = 1; id < 12; id += 2) quick.expect(id, id % 3 == 0 ? kLong : kShort);
  slow.post_receives(1);
  for (uint64_t id = 0; id < 12; id += 2) slow.expect(id, id % 3 == 0 ? kLong : kShort);
  sender.outbox().confirm(0, 12);
}

TEST_F(RdDelivery, AQueuePairThatIsNotReadyYetGetsItsMessagesLater) {
  RdEndpoint sender(near_);
  RdEndpoint receiver(far_, {.receiving = false});
  set_state(receiver.qp(), IBV_QPS_RESET);
  sender.send(receiver.address(), 1, kShort);
  EXPECT_TRUE(stays_empty(sender.outbox().cq()));
  activate_ud(receiver.qp());
  receiver.post_receives(1);
  receiver.expect(1, kShort);
  sender.outbox().confirm(1);
}

TEST_F(RdDelivery, ThreadsWithTheirOwnQueuePairsShareThePool) {
  const auto converse = [this] {
    RdEndpoint one(near_);
    RdEndpoint other(far_);
    for (uint64_t id = 0; id != 30; ++id) {
      one.deliver(other, id, id % 10 == 5 ? kLong : kShort);
      other.deliver(one, id);
    }
  };
  auto second = std::async(std::launch::async, converse);
  auto third = std::async(std::launch::async, converse);
  converse();
  second.get();
  third.get();
}

TEST_F(RdDelivery, MessagesSurviveASenderThatIsDestroyedAtOnce) {
  RdEndpoint receiver(far_);
  {
    const Node node(Site::near);
    RdEndpoint sender(node);
    for (uint64_t id = 0; id != 8; ++id) {
      sender.send(receiver.address(), id, id == 5 ? kLong : kShort, {.flags = 0});
    }
  }
  for (uint64_t id = 0; id != 8; ++id) receiver.expect(id, id == 5 ? kLong : kShort);
}

TEST_F(RdDelivery, ASendSucceedsThoughItsReceiverIsDestroyedAtOnce) {
  for (const size_t length : {kShort, kLong}) {
    RdEndpoint sender(near_);
    {
      const Node node(Site::far);
      RdEndpoint receiver(node);
      sender.send(receiver.address(), 1, length);
      receiver.expect(1, length);
    }
    sender.outbox().confirm(1);
  }
}

TEST_F(RdDelivery, APeerThatNeverExistedFailsAlone) {
  RdEndpoint sender(near_);
  RdEndpoint receiver(far_);
  expect_unreachable(sender, {receiver.address().gid, 0x654321});
  sender.deliver(receiver, 1);
  EXPECT_EQ(state_of(sender.qp()), IBV_QPS_RTS);
}

TEST_F(RdDelivery, ADestroyedPeerFailsAlone) {
  RdEndpoint sender(near_);
  RdEndpoint survivor(far_);
  std::optional<RdEndpoint> doomed(std::in_place, far_, RdSpec{.receiving = false});
  const Address gone = doomed->address();
  sender.send(gone, 1, kLong);
  sender.send(survivor.address(), 2, kShort);
  survivor.expect(2, kShort);
  doomed.reset();
  EXPECT_EQ(sender.outbox().outcome(1), IBV_WC_RETRY_EXC_ERR);
  sender.outbox().confirm(2);
  expect_unreachable(sender, gone);
  sender.deliver(survivor, 3);
}

// For devices that give a number out again soon.
using RdReusedNumber = RdDelivery;

TEST_F(RdReusedNumber, NoStaleMessageReachesTheNewOwner) {
  RdEndpoint sender(near_);
  std::deque<RdEndpoint> owners;
  owners.emplace_back(far_, RdSpec{.receiving = false}).post_receives(1);
  const Address address = owners.back().address();
  sender.send(address, 0, kShort);
  sender.outbox().confirm(0);
  sender.send(address, 1, kLong);
  sender.send(address, 2, kShort);
  owners.clear();
  while (owners.emplace_back(far_).address().qpn != address.qpn) ASSERT_LT(owners.size(), 32U);

  EXPECT_EQ(sender.outbox().outcome(1), IBV_WC_RETRY_EXC_ERR);
  EXPECT_EQ(sender.outbox().outcome(2), IBV_WC_RETRY_EXC_ERR);
  sender.deliver(owners.back(), 3);
}

TEST(RdPool, WaitingForAReceiveOutlastsTheTimeOut) {
  const Settings impatient{{"VERBSHIM_RD_TIMEOUT", "2s"}};
  const Node near(Site::near, impatient);
  const Node far(Site::far, impatient);
  RdEndpoint sender(near);
  RdEndpoint receiver(far, {.receiving = false});
  sender.send(receiver.address(), 1, kShort);
  sender.send(receiver.address(), 2, kLong);
  sleep_ms(2500);
  receiver.post_receives(1);
  receiver.expect(1, kShort);
  receiver.expect(2, kLong);
  sender.outbox().confirm(1, 2);
}

TEST(RdPool, QueuePairsShareOneConnectionBothWays) {
  Transcript transcript;
  const Node near(Site::near);
  const Node far(Site::far);
  RdEndpoint one(near);
  RdEndpoint other(far);
  EXPECT_EQ(transcript.new_connections(), 0);
  one.deliver(other, 1);
  EXPECT_GT(transcript.new_connections(), 0);
  other.deliver(one, 2);
  RdEndpoint neighbour(near);
  neighbour.deliver(other, 3);
  other.deliver(neighbour, 4);
  EXPECT_EQ(transcript.new_connections(), 0);
}

TEST(RdPool, AnIdleConnectionIsReleasedAndItsFlowsGoOn) {
  Transcript transcript;
  const Settings settings{{"VERBSHIM_POOL_IDLE", "100ms"}};
  const Node near(Site::near, settings);
  const Node far(Site::far, settings);
  RdEndpoint one(near);
  RdEndpoint other(far);
  one.deliver(other, 1);
  transcript.new_connections();
  for (Deadline deadline; transcript.new_connections() == 0; deadline.pause("a new connection")) {
    sleep_ms(500);
    one.deliver(other, 2);
    other.deliver(one, 3);
  }
  EXPECT_TRUE(stays_empty(other.inbox().cq()));
}

TEST(RdPool, BothEndsMayConnectAtOnceWithRoomForOneConnection) {
  for (const char* size : {"64", "2", "1"}) {
    const Settings settings{{"VERBSHIM_POOL_SIZE", size}};
    const Node near(Site::near, settings);
    const Node far(Site::far, settings);
    RdEndpoint one(near);
    RdEndpoint other(far);
    const auto length_of = [](uint64_t id) { return id == 3 ? kLong : kShort; };
    for (uint64_t id = 0; id != 6; ++id) {
      one.send(other.address(), id, length_of(id));
      other.send(one.address(), id, length_of(id));
    }
    for (uint64_t id = 0; id != 6; ++id) {
      one.expect(id, length_of(id));
      other.expect(id, length_of(id));
    }
    one.outbox().confirm(0, 6);
    other.outbox().confirm(0, 6);
  }
}

TEST(RdPool, OnlyAllowedAddressesMayConnect) {
  const auto send_to_node_allowing = [](const char* subnets) {
    const Node far(Site::far, {{"VERBSHIM_POOL_ALLOW", subnets}});
    RdEndpoint receiver(far);
    const Node near(Site::near, {{"VERBSHIM_RD_TIMEOUT", "10s"}});
    RdEndpoint sender(near);
    sender.send(receiver.address(), 1, kShort);
    const ibv_wc_status status = sender.outbox().outcome(1);
    EXPECT_EQ(stays_empty(receiver.inbox().cq()), status != IBV_WC_SUCCESS);
    return status;
  };
  EXPECT_EQ(send_to_node_allowing("172.31.0.0/16"), IBV_WC_RETRY_EXC_ERR);
  EXPECT_EQ(send_to_node_allowing("172.31.0.0/16, 0.0.0.0/0, fe80::/10"), IBV_WC_SUCCESS);
}

// For devices that have UD.
class RdMixed : public testing::Test {
 protected:
  Node near_{Site::near, {{"VERBSHIM_RD", "prefer"}, {"VERBSHIM_RD_TIMEOUT", "10s"}}};
  Node far_{Site::far, {{"VERBSHIM_RD", "prefer"}}};
  Node plain_node_{Site::far, {{"VERBSHIM_RD", "off"}}};
  RdEndpoint preferring_{near_};
  RdEndpoint plain_{plain_node_};
};

TEST_F(RdMixed, PlainPeersExchangeDatagramsBothWaysAndSeeNothingElse) {
  for (uint64_t id = 0; id != 8; ++id) preferring_.send(plain_.address(), id, kShort + id);
  for (uint64_t id = 0; id != 8; ++id) {
    EXPECT_EQ(plain_.expect(id, kShort + id).src_qp, preferring_.qp()->qp_num);
  }
  preferring_.outbox().confirm(0, 8);
  for (uint64_t id = 0; id != 40; ++id) {
    const ibv_wc wc =
        plain_.deliver(preferring_, id, 1000, {.opcode = IBV_WR_SEND_WITH_IMM, .immediate = 5});
    EXPECT_EQ(wc.src_qp, plain_.qp()->qp_num);
    EXPECT_EQ(wc.imm_data, 5U);
  }
  EXPECT_TRUE(stays_empty(plain_.inbox().cq()));
}

TEST_F(RdMixed, ABurstFromAPlainPeerFillsEveryPostedReceive) {
  for (uint64_t id = 0; id != RdSpec{}.depth; ++id) plain_.send(preferring_.address(), id, 1000);
  for (uint64_t id = 0; id != RdSpec{}.depth; ++id) preferring_.expect(id, 1000);
}

TEST_F(RdMixed, OneQueuePairServesBothKindsOfPeerInPostingOrder) {
  RdEndpoint reliable(far_, {.receiving = false});
  preferring_.send(reliable.address(), 1, kLong);
  preferring_.send(plain_.address(), 2, kShort);
  plain_.expect(2, kShort);
  reliable.post_receives(1);
  reliable.expect(1, kLong);
  preferring_.outbox().confirm(1, 2);
}

TEST_F(RdMixed, OnlyAPeerKnownToBeReliableIsReportedDead) {
  preferring_.send({plain_.address().gid, 0x654321}, 1, kShort);
  preferring_.outbox().confirm(1);

  std::optional<RdEndpoint> reliable(std::in_place, far_);
  const Address gone = reliable->address();
  preferring_.deliver(*reliable, 2);
  reliable.reset();
  preferring_.send(gone, 3, kShort);
  EXPECT_EQ(preferring_.outbox().outcome(3), IBV_WC_RETRY_EXC_ERR);
}

TEST_F(RdMixed, RequireRefusesAPlainPeer) {
  const Node node(Site::near);
  RdEndpoint requiring(node);
  requiring.send(plain_.address(), 1, kShort);
  EXPECT_EQ(requiring.outbox().outcome(1), IBV_WC_RETRY_EXC_ERR);
  EXPECT_TRUE(stays_empty(plain_.inbox().cq()));
}

// Soft-RoCE joins no IP group by itself, so this uses ff02::1 and needs a link-local GID there.
TEST_F(RdMixed, MulticastStaysPlain) {
  const Address group{{.raw = {0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}}, 0xffffff};
  const Node near(Site::near);
  const Node far(Site::far);
  RdEndpoint sender(near);
  RdEndpoint member(far);
  for (ibv_qp* qp : {member.qp(), plain_.qp()}) ASSERT_EQ(ibv_attach_mcast(qp, &group.gid, 0), 0);
  sender.send(group, 1, kShort);
  sender.outbox().confirm(1);
  EXPECT_EQ(member.expect(1, kShort).src_qp, sender.qp()->qp_num);
  plain_.expect(1, kShort);
  for (ibv_qp* qp : {member.qp(), plain_.qp()}) EXPECT_EQ(ibv_detach_mcast(qp, &group.gid, 0), 0);
}

}  // namespace
}  // namespace verbshim::test
