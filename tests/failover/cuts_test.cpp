// Cuts a link before each step of a conversation in turn, and restores it at a seeded later one.

#include <algorithm>
#include <deque>
#include <random>

#include "tests/failover/machines.h"

namespace verbshim::test {
namespace {

constexpr uint32_t kMessages = 12;
constexpr size_t kWrite = 256;
constexpr uint8_t kPoison = 0xa5;

bool is_poisoned(std::span<const uint8_t> bytes) {
  return std::ranges::count(bytes, kPoison) == std::ssize(bytes);
}

// One direction: short and long messages, each third of which follows an RDMA write. The receiver
// overwrites whatever it is done with, and uses no buffer twice.
class Stream {
 public:
  Stream(RdEndpoint& sender, const Node& from, RdEndpoint& receiver, const Node& to)
      : sender_(sender),
        receiver_(receiver),
        source_(from.pd(), kWrite),
        target_(to.pd(), kMessages * kWrite) {
    fill_payload(source_.bytes(), kWrite);
  }

  // Returns whether all is done.
  bool advance(uint32_t window) {
    for (; posted_ != kMessages && posted_ - received_.size() < window; ++posted_) post();
    while (const auto wc = try_completion(sender_.outbox().cq())) {
      require_equal("the next completed send", wc->wr_id, in_flight_.front());
      in_flight_.pop_front();
      if (wc->wr_id < kMessages || wc->status != IBV_WC_RETRY_EXC_ERR)
        require_equal("a send's status", wc->status, IBV_WC_SUCCESS);
      if (wc->wr_id >= kMessages && wc->status == IBV_WC_SUCCESS)
        must_have_landed_.at(wc->wr_id - kMessages) = true;
    }
    while (const auto wc = try_completion(receiver_.inbox().cq())) take(*wc);
    return received_.size() == kMessages && in_flight_.empty();
  }

  void expect_no_late_write() const {
    for (uint32_t number = 0; number < kMessages; ++number) {
      EXPECT_TRUE(is_poisoned(received_.at(number))) << "receive " << number;
      EXPECT_TRUE(is_poisoned(target_.bytes(number * kWrite, kWrite))) << "write " << number;
      EXPECT_TRUE(has_landed_.at(number) || !must_have_landed_.at(number)) << "write " << number;
    }
  }

 private:
  static size_t length_of(uint32_t number) { return number % 4 >= 2 ? kLong : kShort + number; }

  void post() {
    if (posted_ % 3 == 2) {
      Send write = remote_access(kMessages + posted_, IBV_WR_RDMA_WRITE, source_.sge(), target_);
      write.remote_address += posted_ * kWrite;
      post_extended(sender_.qp(), sender_.addressed(receiver_.address(), write), {});
      in_flight_.push_back(write.id);
    }
    sender_.send(receiver_.address(), posted_, length_of(posted_));
    in_flight_.push_back(posted_);
  }

  void take(const ibv_wc& wc) {
    const auto number = static_cast<uint32_t>(received_.size());
    receiver_.inbox().verify(wc, number, length_of(number));
    const std::span written = target_.bytes(number * kWrite, kWrite);
    has_landed_.at(number) = is_payload(written, kWrite);
    std::ranges::fill(written, kPoison);
    std::ranges::fill(received_.emplace_back(receiver_.inbox().header_of(wc), kGrhSize + kLong),
                      kPoison);
  }

  RdEndpoint& sender_;
  RdEndpoint& receiver_;
  const Buffer source_;
  const Buffer target_;
  uint32_t posted_ = 0;
  std::deque<uint64_t> in_flight_;
  std::vector<std::span<uint8_t>> received_;
  std::array<bool, kMessages> has_landed_{};
  std::array<bool, kMessages> must_have_landed_{};
};

struct Outcome {
  uint64_t steps;
  bool has_moved;
};

// With a `cut` of zero nothing fails.
Outcome converse(const sim::Personality& personality, uint32_t cut) {
  std::mt19937 random(cut);
  const ScopedEnv quiet("VERBSHIM_LOG", "error");
  // The test's own pauses must not count against the peer.
  const ScopedEnv timeout("VERBSHIM_RD_TIMEOUT", "600s");
  Machines machines({.personality = personality, .one_network = random() % 2 == 0});
  const RdSpec spec{.depth = 2 * kMessages, .send_ops = kRdmaOps};
  RdEndpoint near(machines.near, spec);
  RdEndpoint far(machines.far, spec);
  machines.introduce(near, far);
  Stream forth(near, machines.near, far, machines.far);
  Stream back(far, machines.far, near, machines.near);

  const uint64_t start = sim::totals().steps;
  const int victim = random() % 2 == 0 ? kNear : kFar;
  if (cut != 0) sim::set_link_at(start + cut, victim, false);
  if (random() % 3 != 0) {
    const uint64_t restored = start + cut + 1 + random() % 200;
    sim::set_link_at(restored, victim, true);
    if (cut != 0 && random() % 2 == 0)
      sim::set_link_at(restored + random() % 50, kNearStandby + victim, false);
  }
  const uint32_t window = cut == 0 ? 1 : 1 + random() % 4;
  bool has_moved = false;
  machines.await([&] {
    has_moved = has_moved || sim::usage(kNearStandby).qps + sim::usage(kFarStandby).qps != 0;
    const bool is_done = forth.advance(window);
    return back.advance(window) && is_done;
  });
  const uint64_t steps = sim::totals().steps - start;

  for (const int device : {kNear, kFar, kNearStandby, kFarStandby}) sim::set_link(device, true);
  const auto end = machines.now() + 100ms;
  machines.await([&] { return machines.now() >= end; });
  EXPECT_FALSE(try_completion(near.inbox().cq()) || try_completion(far.inbox().cq()));
  forth.expect_no_late_write();
  back.expect_no_late_write();
  return {steps, has_moved};
}

TEST(Cuts, NothingIsLostDoubledReorderedLeakedOrWrittenLate) {
  const std::array devices{sim::plain, sim::irdma, sim::with_srq, sim::erdma, sim::infiniband};
  // $TEST_ALL_DEVICES cuts each step on each kind of device, and not on each in turn.
  const size_t kinds = getenv("TEST_ALL_DEVICES") != nullptr ? devices.size() : 1;
  const uint32_t stride = getenv("TEST_INSTRUMENTED") != nullptr ? 7 : 1;
  const uint64_t steps = converse(sim::plain, 0).steps;
  ASSERT_GT(steps, 4 * kMessages);
  uint64_t moves = 0;
  for (uint32_t cut = 1; cut <= steps && !HasFailure(); cut += stride) {
    for (size_t kind = 0; kind < kinds; ++kind) {
      const sim::Personality& device = devices.at((cut + kind) % devices.size());
      SCOPED_TRACE("cut at step " + std::to_string(cut) + " on " + device.name);
      ASSERT_NO_THROW(moves += converse(device, cut).has_moved ? 1 : 0);
    }
  }
  EXPECT_GT(moves, steps / stride / 4);
}

}  // namespace
}  // namespace verbshim::test
