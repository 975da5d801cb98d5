#include "tests/unit/pool/mock_peer.h"
#include "tests/unit/swarm.h"

namespace verbshim::test {
namespace {

using PoolConnector = PoolTest;

TEST_F(PoolConnector, TakesTheShortAnswerOfVersion1) {
  MockPeer peer;
  peer.post_send(0);
  const wire::Hello hello = peer.next_request();
  EXPECT_EQ(hello.min_version, 1);
  EXPECT_EQ(hello.max_version, 2);
  wire::Answer answer = MockPeer::answer();
  answer.version = 1;
  Bytes reply = encoded(answer);
  reply.resize(24);
  peer.accept(reply);
  EXPECT_EQ(peer.next<wire::Message>().length, 8);
  peer.acknowledge(1);
  EXPECT_EQ(peer.next_completion().status, IBV_WC_SUCCESS);
}

TEST_F(PoolConnector, AsksABusyPeerAgainAndSaysHowLongItHasWaited) {
  MockPeer peer;
  peer.post_send(0);
  EXPECT_EQ(peer.next_request().waited_ms, 0);
  const int64_t with_the_attempt = sim::usage(1).rc_qps;
  peer.reject(wire::Status::busy);
  for (Deadline deadline; sim::usage(1).rc_qps == with_the_attempt;) deadline.pause("its end");
  peer.clock.advance(20ms);
  EXPECT_EQ(peer.next_request().waited_ms, 20);
}

TEST_F(PoolConnector, FailsTheSendAtOnceWhenDenied) {
  MockPeer peer;
  peer.post_send(0);
  peer.next_request();
  peer.reject(wire::Status::denied);
  EXPECT_EQ(peer.next_completion().status, IBV_WC_RETRY_EXC_ERR);
}

TEST_F(PoolConnector, SlowConnectStopsNeitherTrafficNorOtherConnections) {
  sim::reset(4);
  Swarm swarm(4, 1);
  swarm.send(0, 1);
  swarm.drain();

  sim::hold_connects(3, true);
  swarm.send(0, 3);
  for (Deadline deadline; sim::totals().held_connects == 0;) deadline.pause("the slow call");
  // The first has its connection, and the second needs a new one.
  swarm.send(0, 1);
  swarm.send(0, 2);
  for (Deadline deadline; swarm.received() < 3 && deadline.wait();) swarm.poll();
  EXPECT_EQ(swarm.received(), 3);
  sim::hold_connects(3, false);
  swarm.drain();
}

TEST_F(PoolConnector, HearsARejectionThatHasFlushedItsQueuePair) {
  sim::reset(2, sim::iwarp);
  Swarm swarm(2, 2);
  swarm.send(0, 1);
  swarm.drain();
  // This flow is told to join the connection that the first one made.
  swarm.send(2, 3);
  swarm.drain();
  EXPECT_LT(sim::totals().connection_requests, 20);
}

}  // namespace
}  // namespace verbshim::test
