#include "tests/unit/pool/mock_peer.h"

namespace verbshim::test {
namespace {

using PoolRxFlows = PoolTest;

TEST_F(PoolRxFlows, DuplicateOnANewConnectionIsAcknowledgedAndNotDelivered) {
  MockPeer peer;
  peer.post_receive(0);
  peer.post_receive(1);
  for (const uint64_t pool : {1, 2}) {
    wire::Hello hello = peer.hello();
    hello.pool = pool;
    peer.connect(hello);
    peer.send_frame(encoded(peer.open(), MockPeer::Message{}));
    EXPECT_EQ(peer.next<wire::Ack>().sequence, 1);
  }
  EXPECT_EQ(peer.next_completion().wr_id, 0);
  EXPECT_TRUE(peer.has_no_completion());
}

TEST_F(PoolRxFlows, RefusedMessageUsesOneReceiveThoughItsAckIsLost) {
  MockPeer peer;
  peer.post_receive(0, kGrhSize + 1);
  peer.post_receive(1);
  for (const uint64_t pool : {1, 2}) {
    wire::Hello hello = peer.hello();
    hello.pool = pool;
    peer.connect(hello);
    peer.send_frame(encoded(peer.open(), MockPeer::Message{}));
    EXPECT_EQ(peer.next<wire::Ack>().status, wire::Status::too_long);
  }
  EXPECT_EQ(peer.next_completion().status, IBV_WC_LOC_LEN_ERR);
  EXPECT_TRUE(peer.has_no_completion());

  peer.send_frame(encoded(peer.open(1), MockPeer::Message{}));
  const ibv_wc next = peer.next_completion();
  EXPECT_EQ(next.status, IBV_WC_SUCCESS);
  EXPECT_EQ(next.wr_id, 1);
}

TEST_F(PoolRxFlows, SenderThatFoundNoReceiveHearsWhenOneIsPosted) {
  MockPeer peer;
  peer.connect(peer.hello());
  peer.send_frame(encoded(peer.open(), MockPeer::Message{}));
  EXPECT_EQ(peer.next<wire::Ack>().status, wire::Status::no_receive);
  peer.post_receive(0);
  const auto ack = peer.next<wire::Ack>();
  EXPECT_EQ(ack.status, wire::Status::ok);
  EXPECT_EQ(ack.sequence, 0);
  EXPECT_EQ(ack.window, 1);
}

}  // namespace
}  // namespace verbshim::test
