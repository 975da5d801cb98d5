#include "tests/unit/pool/mock_peer.h"

namespace verbshim::test {
namespace {

using PoolAcceptor = PoolTest;

wire::Answer answer_to_versions(uint8_t lowest, uint8_t highest) {
  MockPeer peer;
  wire::Hello hello = peer.hello();
  hello.min_version = lowest;
  hello.max_version = highest;
  return peer.connect(hello);
}

TEST_F(PoolAcceptor, PicksTheHighestVersionThatBothSpeak) {
  for (const auto& [highest, picked] : {std::pair(1, 1), {2, 2}, {9, 2}}) {
    const wire::Answer answer = answer_to_versions(1, highest);
    EXPECT_EQ(answer.status, wire::Status::ok);
    EXPECT_EQ(answer.version, picked);
  }
  EXPECT_EQ(answer_to_versions(3, 9).status, wire::Status::bad_version);
}

TEST_F(PoolAcceptor, DeclinesFeaturesThatItDoesNotKnow) {
  MockPeer peer;
  wire::Hello hello = peer.hello();
  hello.features = 0xff & ~wire::Hello::kRerouted;
  const wire::Answer answer = peer.connect(hello);
  EXPECT_EQ(answer.status, wire::Status::ok);
  EXPECT_EQ(answer.features, wire::kFeatures);
}

TEST_F(PoolAcceptor, SaysWhyItRejects) {
  MockPeer peer;
  wire::Hello hello = peer.hello();
  ++hello.target;
  EXPECT_EQ(peer.connect(hello).status, wire::Status::gone);
  hello = peer.hello();
  hello.depth = wire::kMinDepth - 1;
  EXPECT_EQ(peer.connect(hello).status, wire::Status::denied);
}

}  // namespace
}  // namespace verbshim::test
