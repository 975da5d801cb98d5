#include "tests/unit/pool/mock_peer.h"

namespace verbshim::test {
namespace {

using PoolTransport = PoolTest;

Bytes message_behind_an_extension(const MockPeer& peer) {
  const wire::Extension unknown{static_cast<wire::Kind>(200), 0, sizeof(uint32_t)};
  return encoded(peer.open(), unknown, uint32_t{0xffffffff}, MockPeer::Message{.payload = 5});
}

TEST_F(PoolTransport, SkipsARecordThatItDoesNotKnow) {
  MockPeer peer;
  peer.post_receive(0);
  peer.connect(peer.hello());
  peer.send_frame(message_behind_an_extension(peer));
  EXPECT_EQ(peer.next_completion().byte_len, kGrhSize + 8);
  EXPECT_EQ(peer.program.node.bytes(0, kGrhSize + 8)[kGrhSize], 5);
}

TEST_F(PoolTransport, HangsUpOnSuchARecordInVersion1) {
  MockPeer peer;
  peer.post_receive(0);
  wire::Hello hello = peer.hello();
  hello.max_version = 1;
  peer.connect(hello);
  peer.send_frame(message_behind_an_extension(peer));
  peer.await_hang_up();
  EXPECT_TRUE(peer.has_no_completion());
}

TEST_F(PoolTransport, AnswersAPingWithItsCountOfReceives) {
  MockPeer peer;
  const uint8_t depth = peer.connect(peer.hello()).depth;
  peer.send_frame({}, wire::FrameHeader::kPing);
  EXPECT_EQ(peer.next<wire::FrameHeader>().posted, depth + 1);
}

}  // namespace
}  // namespace verbshim::test
