#include "tests/unit/pool/mock_peer.h"

namespace verbshim::test {
namespace {

using PoolWatchdog = PoolTest;

TEST_F(PoolWatchdog, ClosesAConnectionThatHasBeenIdleForPoolIdle) {
  const ScopedEnv idle("VERBSHIM_POOL_IDLE", "10s");
  MockPeer peer;
  peer.connect(peer.hello());
  peer.send_frame({}, wire::FrameHeader::kPing);
  peer.next<wire::FrameHeader>();
  peer.clock.advance(9s);
  EXPECT_FALSE(peer.take<wire::FrameHeader>());
  peer.clock.advance(1s);
  EXPECT_NE(peer.next<wire::FrameHeader>().flags & wire::FrameHeader::kClosing, 0);
}

TEST_F(PoolWatchdog, PingsASilentPeerAndCutsItAtHalfTheTimeout) {
  const ScopedEnv timeout("VERBSHIM_RD_TIMEOUT", "10s");
  MockPeer peer;
  peer.post_send(0);
  peer.next_request();
  peer.accept();
  EXPECT_EQ(peer.next<wire::FrameHeader>().flags, 0);
  peer.clock.advance(1s);
  EXPECT_EQ(peer.next<wire::FrameHeader>().flags, wire::FrameHeader::kPing);
  peer.clock.advance(4s);
  peer.await_hang_up();
  EXPECT_EQ(peer.next_request().known_pool, MockPeer::kPool);
  EXPECT_TRUE(peer.has_no_completion());
}

TEST_F(PoolWatchdog, DropsAPeerThatConnectsAndSendsNothing) {
  MockPeer peer;
  const int64_t before = sim::usage(1).rc_qps;
  peer.connect(peer.hello());
  peer.clock.advance(8s);
  EXPECT_EQ(sim::usage(1).rc_qps, before + 1);
  peer.clock.advance(1s);
  peer.await_hang_up();
}

}  // namespace
}  // namespace verbshim::test
