#include "tests/unit/pool/mock_peer.h"

namespace verbshim::test {
namespace {

using PoolTxFlows = PoolTest;

TEST_F(PoolTxFlows, ResendsWhatWasNotAcknowledgedOnTheNextConnection) {
  MockPeer peer;
  peer.post_send(0);
  peer.post_send(1);
  peer.next_request();
  peer.accept();
  const auto first = peer.next<wire::Open>();
  peer.acknowledge(1);
  EXPECT_EQ(peer.next_completion().wr_id, 0);

  peer.hang_up();
  peer.next_request();
  peer.accept();
  const auto second = peer.next<wire::Open>();
  EXPECT_EQ(second.flow, first.flow);
  EXPECT_EQ(second.sequence, 1);
  EXPECT_TRUE(peer.has_no_completion());
  peer.acknowledge(2);
  EXPECT_EQ(peer.next_completion().wr_id, 1);
}

TEST_F(PoolTxFlows, GivesASilentPeerUpAtTheTimeoutAndNoSooner) {
  const ScopedEnv timeout("VERBSHIM_RD_TIMEOUT", "10s");
  MockPeer peer;
  peer.post_send(0);
  peer.next_request();
  peer.clock.advance(10s - 1ns);
  EXPECT_TRUE(peer.has_no_completion());
  peer.clock.advance(1ns);
  EXPECT_EQ(peer.next_completion().status, IBV_WC_RETRY_EXC_ERR);
}

TEST_F(PoolTxFlows, RefusedAddressHandleDoesNotSpoilLaterOnes) {
  const ScopedEnv quiet("VERBSHIM_LOG", "error");
  const Datagrams from(0);
  const Datagrams to(1);
  // Source GID 0 is IPv6, and the destination is IPv4.
  EXPECT_EQ(from.send_to(to, route_to(to.node.device.gid(), 0)), IBV_WC_RETRY_EXC_ERR);
  EXPECT_EQ(from.send_to(to, route_to(to.node.device.gid())), IBV_WC_SUCCESS);
}

}  // namespace
}  // namespace verbshim::test
