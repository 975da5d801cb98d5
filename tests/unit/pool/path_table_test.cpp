// What a pool believes of a peer's standby addresses, and what it does for a peer that has none.

#include "tests/unit/pool/mock_peer.h"

namespace verbshim::test {
namespace {

class PoolPathTable : public PoolTest {
 protected:
  // The program's sim1 has the standby sim2. sim3 is some other host.
  void SetUp() override {
    PoolTest::SetUp();
    sim::reset(4);
    sim::add_to_machine(2, 1, 0);
  }

  static void connect(MockPeer& peer) {
    wire::Hello hello = peer.hello();
    hello.features = wire::kStandby;
    ASSERT_EQ(peer.connect(hello).features, wire::kStandby);
  }
  static void name_standby(MockPeer& peer, int device, uint32_t count = 1) {
    wire::StandbyAddresses named{count, {}};
    std::ranges::copy(Device("sim" + std::to_string(device)).gid().raw, named.addresses[0].begin());
    peer.send_frame(
        encoded(wire::Extension{wire::Kind::standby_addresses, 0, sizeof(named)}, named));
  }
  // The answer to a request from sim3 that claims to be the mock's.
  static wire::Status pose_as(MockPeer& peer) {
    const auto term = [](const ibv_gid& gid) {
      constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
      const uint64_t mixed = gid.global.subnet_prefix * kOdd + gid.global.interface_id;
      return (mixed ^ mixed >> 32) * kOdd;
    };
    wire::Hello hello = peer.hello();
    hello.features = wire::kStandby | wire::Hello::kRerouted;
    hello.known_pool = (term(Device("sim0").gid()) + term(Device("sim1").gid())) << 1;
    const Device other("sim3");
    const MockLink link(other);
    CmPeer cm(3, RDMA_PS_IB);
    peer.clock.settle();
    cm.request(link.qp(), 1, 20480 + peer.program.qp->qp_num % 4, encoded(hello));
    const CmEvent answer = cm.next_event();
    return wire::parse<wire::Answer>(std::as_bytes(std::span(answer.data))).value().status;
  }

  const ScopedEnv standby_{"VERBSHIM_POOL_STANDBY", "sim2"};
};

TEST_F(PoolPathTable, OnlyAnAddressThatAHostHasNamedSpeaksForIt) {
  MockPeer peer;
  connect(peer);
  peer.send_frame({});
  EXPECT_EQ(peer.next<wire::Extension>().kind, wire::Kind::standby_addresses);
  EXPECT_EQ(pose_as(peer), wire::Status::gone);
  name_standby(peer, 3);
  ASSERT_TRUE(peer.has_no_completion());
  EXPECT_EQ(pose_as(peer), wire::Status::ok);
}

TEST_F(PoolPathTable, TooManyAddressesBreakTheProtocol) {
  MockPeer peer;
  connect(peer);
  name_standby(peer, 3, wire::StandbyAddresses::kMax + 1);
  peer.await_hang_up();
}

TEST_F(PoolPathTable, AKeyQueryOnASharedConnectionBreaksTheProtocol) {
  MockPeer peer;
  connect(peer);
  peer.send_frame(encoded(wire::Extension{wire::Kind::key_query, 0, sizeof(wire::Key)},
                          wire::Key{peer.program.node.buffer.rkey()}));
  peer.await_hang_up();
}

TEST_F(PoolPathTable, AVersion1PeerGetsAPlainRequestFromTheStandby) {
  MockPeer peer;
  wire::Answer old = MockPeer::answer();
  old.version = 1;
  peer.post_send(1);
  peer.next_request();
  peer.accept(encoded(old));
  peer.next<wire::Message>();
  peer.acknowledge(1);
  ASSERT_EQ(peer.next_completion().status, IBV_WC_SUCCESS);
  EXPECT_FALSE(peer.take<wire::Extension>());

  sim::set_link(1, false);
  peer.post_send(2);
  for (Deadline deadline; sim::usage(2).qps == 0; deadline.pause("the device to give up"))
    ASSERT_TRUE(peer.has_no_completion());
  const wire::Hello hello = peer.next_request();
  EXPECT_EQ(hello.features & wire::Hello::kRerouted, 0);
  EXPECT_EQ(hello.known_pool, MockPeer::kPool);
  peer.accept(encoded(old));
  EXPECT_EQ(peer.next<wire::Open>().sequence, 1);
  peer.acknowledge(2);
  EXPECT_EQ(peer.next_completion().status, IBV_WC_SUCCESS);
}

}  // namespace
}  // namespace verbshim::test
