// Seeded bad input: for the frame parser, and for a live pool from a mock peer on sim2.

#include <algorithm>
#include <random>

#include "tests/unit/fixture.h"
#include "tests/unit/mock_link.h"
#include "tests/unit/swarm.h"

namespace verbshim::test {
namespace {

// Records that are well formed and near enough to the truth to get past the first checks.
class Fuzzer {
 public:
  explicit Fuzzer(uint32_t seed) : random_(seed) {}

  uint32_t below(size_t bound) { return random_() % bound; }

  // Mostly small, sometimes at an edge.
  uint32_t number() {
    constexpr std::array<uint32_t, 8> kEdges{1023,    1024,     8192,     0xffff,
                                             1 << 30, 1U << 31, ~0U >> 1, ~0U};
    return below(12) == 0 ? kEdges[below(kEdges.size())] + below(2) : below(4);
  }

  void add_message(Bytes& bytes) {
    const wire::Message message{.kind = below(5) == 0 ? wire::Kind::rts : wire::Kind::message,
                                .flags = static_cast<uint8_t>(below(4) == 0 ? below(8) : 0),
                                .stream = stream(),
                                .length = below(4) == 0 ? below(1500) : below(100),
                                .qkey = below(16) == 0 ? number() : kQkey,
                                .immediate = number()};
    append(bytes, message);
    bytes.insert(bytes.end(), message.payload_bytes(), 0x5a);
  }

  void add_answer(Bytes& bytes) {
    if (below(4) == 0) {
      append(bytes, wire::Cts{wire::Kind::cts, 0, static_cast<uint16_t>(below(12)), number()});
      return;
    }
    const auto status = static_cast<wire::Status>(below(2) == 0 ? 0 : below(15));
    append(bytes, wire::Ack{wire::Kind::ack, status, stream(), number(), number()});
  }

  void add_open(Bytes& bytes, uint32_t target, uint64_t incarnation) {
    // An old flow's numbers would make most messages duplicates.
    const uint64_t flow = below(4) == 0 ? below(8) : random_();
    append(bytes, wire::Open{wire::Kind::open, wire::Service::rd, stream(), number(), flow,
                             below(3), incarnation, number(), target, number(), 0});
  }

  void damage(Bytes& bytes) {
    if (below(3) == 0) {
      bytes.resize(below(bytes.size() + 1));
      return;
    }
    for (uint32_t count = 1 + below(3); count != 0; --count) {
      bytes[below(bytes.size())] = below(2) == 0 ? below(256) : 0xff;
    }
  }

 private:
  uint16_t stream() { return below(8) == 0 ? number() : 0; }

  std::mt19937 random_;
};

struct Reencoder {
  Bytes bytes;

  template <class Record>
  bool on(const Record& record) {
    append(bytes, record);
    return true;
  }
  template <class Record>
  bool on(const Record& record, std::span<const std::byte> payload) {
    EXPECT_LE(record.length, wire::kMaxMessage);
    append(bytes, record);
    for (const std::byte each : payload) bytes.push_back(static_cast<uint8_t>(each));
    return true;
  }
};

TEST(FuzzParser, YieldsExactlyItsInputOrRefusesIt) {
  Fuzzer fuzzer(1);
  int refused = 0;
  const int rounds = scaled(20'000);
  for (int round = 0; round < rounds && !HasFailure(); ++round) {
    Bytes frame;
    fuzzer.add_open(frame, 1, 1);
    for (uint32_t count = fuzzer.below(5); count != 0; --count) {
      fuzzer.below(2) == 0 ? fuzzer.add_message(frame) : fuzzer.add_answer(frame);
    }
    const bool damaged = round % 4 != 0;
    if (damaged) fuzzer.damage(frame);
    // A block of exactly this size lets the sanitizers see a read past its end.
    const Bytes input(frame.begin(), frame.end());
    Reencoder seen;
    if (wire::for_each_record(wire::Reader(std::as_bytes(std::span(input))), seen)) {
      EXPECT_EQ(seen.bytes, input) << "round " << round;
    } else {
      ++refused;
      EXPECT_TRUE(damaged) << "round " << round;
      ASSERT_LT(seen.bytes.size(), input.size());
      EXPECT_TRUE(std::equal(seen.bytes.begin(), seen.bytes.end(), input.begin()));
    }
  }
  EXPECT_GT(refused, rounds / 10);
}

// A target endpoint that shares the pool of sim1 with honest traffic from sim0.
class FuzzPool : public PluginTest {
 protected:
  static constexpr uint16_t kPoolPort = 20480;
  static constexpr uint32_t kSlots = 8;
  static constexpr uint32_t kSlot = 2048;
  static constexpr uint32_t kPosted = 1024;  // The rest of each slot must stay zero.
  static constexpr int kPoolSize = 4;

  struct World {
    ScopedEnv ports{"VERBSHIM_POOL_PORTS", "20480-20480"};
    ScopedEnv size{"VERBSHIM_POOL_SIZE", std::to_string(kPoolSize)};
    ScopedEnv timeout{"VERBSHIM_RD_TIMEOUT", "2s"};
    ScopedEnv linger{"VERBSHIM_RD_LINGER", "10ms"};
    ScopedEnv quiet{"VERBSHIM_LOG", "error"};
    Swarm honest{2, 1};
    Device mock{"sim2"};
    const Device& device = honest.node(1).device;
    Cq cq = device.make_cq();
    Buffer memory{device.pd(), size_t{kSlots} * kSlot};
    Buffer outgoing{device.pd(), 20'000};
    Ah to_mock = device.make_ah(mock.gid());
    Qp target = make_qp(device.pd(), {.type = IBV_QPT_UD, .send_cq = cq.get()});
  };

  void SetUp() override {
    PluginTest::SetUp();
    sim::reset(3);
    world_ = std::make_unique<World>();
    activate_ud(world_->target.get());
    for (uint64_t slot = 0; slot < kSlots; ++slot) post_receive(slot);
  }

  void TearDown() override {
    EXPECT_LE(sim::totals().most_rc_qps, kPoolSize + 1);
    for (size_t slot = 0; slot < kSlots; ++slot) {
      const auto rest = world_->memory.bytes(slot * kSlot + kPosted, kSlot - kPosted);
      EXPECT_EQ(std::ranges::count(rest, 0), rest.size());
    }
    world_.reset();
    PluginTest::TearDown();
  }

  void post_receive(uint64_t slot) {
    post_recv(world_->target.get(), slot, world_->memory.sge(slot * kSlot, kPosted));
  }

  void serve_target() {
    while (const auto wc = try_completion(world_->cq.get())) {
      if (wc->wr_id >= kSlots) {
        EXPECT_EQ(wc->wr_id, kSlots + sends_completed_++);
        continue;
      }
      if (wc->status == IBV_WC_SUCCESS && wc->opcode == IBV_WC_RECV) {
        EXPECT_LE(wc->byte_len, kPosted);
        ++delivered_;
      }
      post_receive(wc->wr_id);
    }
  }

  void check_honest_traffic() {
    world_->honest.send(0, 1);
    world_->honest.send(1, 0);
    world_->honest.drain();
  }

  [[nodiscard]] wire::Hello hello(uint64_t pool, bool direct) const {
    return {.direct = static_cast<uint8_t>(direct),
            .pool = pool,
            .source_incarnation = 1,
            .source = 99,
            .target = world_->target->qp_num,
            .timeout_ms = 4000,
            .depth = MockLink::kDepth};
  }

  // Returns the target's incarnation if the pool accepts.
  std::optional<uint64_t> connect(CmPeer& cm, MockLink& link, const Bytes& request) {
    cm.request(link.qp(), 1, kPoolPort, request);
    link.post_receives();
    const CmEvent event = cm.next_event();
    if (event.type != RDMA_CM_EVENT_CONNECT_RESPONSE) return std::nullopt;
    cm.establish(link.qp());
    return wire::parse<wire::Answer>(std::as_bytes(std::span(event.data))).value().incarnation;
  }

  // Returns how many frames the pool took.
  int feed(Fuzzer& fuzzer, const CmPeer& cm, MockLink& link, std::optional<uint64_t> incarnation) {
    int taken = 0;
    for (; taken < 12 && !cm.has_event(); ++taken) {
      Bytes frame = link.header(fuzzer.below(16) == 0 ? fuzzer.below(8) : 0);
      if (incarnation && (taken == 0 || fuzzer.below(3) == 0)) {
        fuzzer.add_open(frame, world_->target->qp_num, *incarnation);
      }
      for (uint32_t count = fuzzer.below(3); count != 0; --count) {
        const bool answers = incarnation.has_value() == (fuzzer.below(20) == 0);
        answers ? fuzzer.add_answer(frame) : fuzzer.add_message(frame);
      }
      if (fuzzer.below(8) == 0) fuzzer.damage(frame);
      if (fuzzer.below(100) == 0) frame.resize(wire::kFrameBytes + 1);
      if (!link.send(frame)) break;
      serve_target();
    }
    return taken;
  }

  std::unique_ptr<World> world_;
  uint64_t sends_completed_ = 0;
  int delivered_ = 0;
};

TEST_F(FuzzPool, SurvivesASenderThatLies) {
  Fuzzer fuzzer(2);
  int refusals = 0;
  const int rounds = scaled(1000);
  for (int round = 0; round < rounds && !HasFailure(); ++round) {
    SCOPED_TRACE("round " + std::to_string(round));
    MockLink link(world_->mock);
    CmPeer cm(2, RDMA_PS_IB);
    Bytes request = encoded(hello(1000 + round, round % 3 == 0));
    if (round % 4 == 0) fuzzer.damage(request);
    if (const auto incarnation = connect(cm, link, request)) {
      feed(fuzzer, cm, link, incarnation);
    } else {
      ++refusals;
    }
    check_honest_traffic();
  }
  EXPECT_GT(refusals, 0);
  EXPECT_GT(delivered_, rounds / 4);
}

TEST_F(FuzzPool, CompletesEverySendToAReceiverThatLies) {
  Fuzzer fuzzer(3);
  uint64_t posted = 0;
  int frames = 0;
  const int rounds = scaled(500);
  {
    constexpr uint32_t kNumber = 100;  // Its first port is kPoolPort.
    CmPeer listener(2, RDMA_PS_IB);
    listener.listen(kPoolPort);
    for (int round = 0; round < rounds && !HasFailure(); ++round) {
      SCOPED_TRACE("round " + std::to_string(round));
      for (Deadline deadline;; deadline.pause("a connection request")) {
        if (listener.has_event() && listener.next_event().type == RDMA_CM_EVENT_CONNECT_REQUEST) {
          break;
        }
        serve_target();
        while (posted - sends_completed_ < 4) {
          post_send(world_->target.get(),
                    {.id = kSlots + posted++,
                     .sge = world_->outgoing.sge(0, fuzzer.below(3) == 0 ? 20'000 : 64),
                     .ah = world_->to_mock.get(),
                     .qpn = kNumber});
        }
      }
      MockLink link(world_->mock);
      Bytes answer = encoded(wire::Answer{.depth = MockLink::kDepth, .pool = 7, .incarnation = 1});
      if (round % 8 == 0) fuzzer.damage(answer);
      listener.accept(link.qp(), answer);
      link.post_receives();
      if (listener.next_event().type == RDMA_CM_EVENT_ESTABLISHED) {
        frames += feed(fuzzer, listener, link, std::nullopt);
      }
      listener.hang_up();
      check_honest_traffic();
    }
  }
  for (Deadline deadline; sends_completed_ != posted; deadline.pause("sends")) serve_target();
  EXPECT_GT(frames, rounds);
}

// The receiver may learn of a connection's end only from the open on the next one.
TEST_F(FuzzPool, ReceivesCompleteInPostingOrderAfterASenderLeavesItsCts) {
  const auto frame_for = [&](const MockLink& link, uint64_t incarnation, wire::Kind kind) {
    Bytes frame = link.header(0);
    append(frame, wire::Open{wire::Kind::open, wire::Service::rd, 0, 0, 5, 1, incarnation, 99,
                             world_->target->qp_num, 0, 0});
    append(frame, wire::Message{kind, 0, 0, 0, kQkey, 0});
    return frame;
  };
  std::array links{MockLink(world_->mock), MockLink(world_->mock)};
  std::array cms{CmPeer(2, RDMA_PS_IB), CmPeer(2, RDMA_PS_IB)};
  const uint64_t incarnation = connect(cms[0], links[0], encoded(hello(1, true))).value();
  ASSERT_TRUE(links[0].send(frame_for(links[0], incarnation, wire::Kind::rts)));
  ASSERT_FALSE(try_completion(world_->cq.get(), 50));

  ASSERT_TRUE(connect(cms[1], links[1], encoded(hello(1, true))));
  std::optional<ibv_wc> wc;
  for (Deadline deadline; !wc; deadline.pause("the message to be taken")) {
    links[1].send(frame_for(links[1], incarnation, wire::Kind::message));
    wc = try_completion(world_->cq.get(), 50);
  }
  EXPECT_EQ(wc->status, IBV_WC_SUCCESS);
  EXPECT_EQ(wc->wr_id, 0);
}

TEST_F(FuzzPool, PeerCannotWriteMemoryThatTheEndpointDidNotOpen) {
  for (const bool direct : {false, true}) {
    MockLink link(world_->mock);
    CmPeer cm(2, RDMA_PS_IB);
    ASSERT_TRUE(connect(cm, link, encoded(hello(1, direct))));
    EXPECT_FALSE(link.send(Bytes(8, 0xff), {.opcode = IBV_WR_RDMA_WRITE,
                                            .remote_address = world_->memory.address(kPosted),
                                            .rkey = world_->memory.rkey()}));
  }
}

}  // namespace
}  // namespace verbshim::test
