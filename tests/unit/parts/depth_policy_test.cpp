// The arithmetic of staging, with no device.

#include "emul/srq/depth_policy.h"

#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "emul/srq/staging_budget.h"

namespace verbshim {
namespace {

constexpr uint64_t kKiB = 1 << 10;
constexpr uint64_t kMiB = 1 << 20;
constexpr uint64_t kGiB = 1 << 30;

// Members with buffers of one size, which take what the policy grants them.
class Process {
 public:
  Process(const StagingLimits& limits, uint32_t wanted, uint64_t size)
      : limits_(limits), wanted_(wanted), size_(size) {}

  uint32_t join(RnrBehaviour rnr = RnrBehaviour::retries) {
    claims_.floors += size_;
    ++claims_.members;
    depths_.push_back(1);
    return set(depths_.size() - 1, DepthPolicy(limits_, claims_).first_depth(rnr, wanted_, size_));
  }
  uint32_t burst(size_t member) {
    return set(member, policy_for(member).depth_after_burst(depths_[member], wanted_, size_));
  }
  uint32_t rest(size_t member) {
    return set(member, policy_for(member).depth_at_rest(depths_[member], wanted_, size_));
  }
  [[nodiscard]] uint32_t depth(size_t member) const { return depths_[member]; }
  [[nodiscard]] const StagingClaims& claims() const { return claims_; }

 private:
  [[nodiscard]] DepthPolicy policy_for(size_t member) const {
    StagingClaims others = claims_;
    others.extra -= (depths_[member] - 1) * size_;
    return {limits_, others};
  }
  uint32_t set(size_t member, uint32_t depth) {
    claims_.extra += depth * size_ - depths_[member] * size_;
    return depths_[member] = depth;
  }

  StagingLimits limits_;
  uint32_t wanted_;
  uint64_t size_;
  StagingClaims claims_;
  std::vector<uint32_t> depths_;
};

TEST(DepthPolicy, GivesFullDepthWhileThatIsCheap) {
  Process process({kGiB, kGiB}, 512, 8 * kKiB);
  for (int i = 0; i < 64; ++i) EXPECT_EQ(process.join(), 512);
}

TEST(DepthPolicy, LeavesRoomForTheFloorsOfLaterMembers) {
  Process process({28 * kMiB, 28 * kMiB}, 4096, 16 * kKiB);
  EXPECT_GT(process.join(), 32);
  for (int i = 1; i < 896; ++i) process.join();
  EXPECT_LE(process.claims().floors + process.claims().extra, 28 * kMiB);
}

TEST(DepthPolicy, GivesOnlyFloorsOnceTheyFillTheBudget) {
  const DepthPolicy policy({kMiB, kMiB}, {.floors = kMiB, .members = 256});
  EXPECT_EQ(policy.first_depth(RnrBehaviour::retries, 512, 4 * kKiB), 1);
  EXPECT_EQ(policy.first_depth(RnrBehaviour::drops, 512, 4 * kKiB), 1);
  EXPECT_EQ(policy.depth_after_burst(1, 512, 4 * kKiB), 1);
  EXPECT_EQ(policy.first_depth(RnrBehaviour::retries, 0, 4 * kKiB), 0);
}

TEST(DepthPolicy, GoesPastTheBudgetForSendersThatCannotWait) {
  Process process({kMiB, 8 * kMiB}, 512, 8 * kKiB);
  EXPECT_EQ(process.join(RnrBehaviour::gives_up), 512);
  EXPECT_EQ(process.join(RnrBehaviour::gives_up), 512);
  EXPECT_EQ(process.join(RnrBehaviour::gives_up), 1);
  EXPECT_EQ(process.join(RnrBehaviour::fatal), 512);
}

TEST(DepthPolicy, MovesDepthToTheMemberWithBursts) {
  Process process({64 * kMiB, 64 * kMiB}, 256, 8 * kKiB);
  for (int i = 0; i < 1000; ++i) process.join();
  ASSERT_LT(process.depth(999), 4);
  for (int i = 0; i < 4; ++i) process.burst(999);
  EXPECT_EQ(process.depth(999), 256);
  for (int i = 0; i < 8; ++i) process.rest(999);
  EXPECT_LE(process.depth(999), 4);
}

TEST(DepthPolicy, IdleMembersNeverTakeWhatIsKeptForBursts) {
  Process process({2 * kMiB, 2 * kMiB}, 64, 8 * kKiB);
  for (int i = 0; i < 64; ++i) process.join();
  for (size_t member = 0; member < 63; ++member) {
    if (process.depth(member) == 1) process.rest(member);
  }
  process.burst(63);
  EXPECT_GE(process.burst(63), 8);
}

TEST(DepthPolicy, KeepsItsBoundsInAnyOrderOfEvents) {
  std::mt19937_64 random(1);
  for (int run = 0; run < 300; ++run) {
    const uint64_t budget = random() % (uint64_t{1} << (random() % 34));
    const auto wanted = static_cast<uint32_t>(1 + random() % 5000);
    Process process({budget, budget}, wanted, uint64_t{64} << (random() % 16));
    process.join();
    for (int step = 0; step < 300; ++step) {
      const size_t member = random() % process.claims().members;
      const uint32_t before = process.depth(member);
      const uint64_t event = random() % 3;
      const uint32_t depth = event == 0   ? process.join()
                             : event == 1 ? process.burst(member)
                                          : process.rest(member);
      ASSERT_GE(depth, event == 1 ? before : 1) << "run " << run;
      ASSERT_LE(depth, wanted) << "run " << run;
      ASSERT_LE(process.claims().extra, budget - std::min(budget / 2, 128 * kMiB)) << "run " << run;
    }
  }
}

TEST(DepthPolicy, DropsTheHeadroomOfBuffersWhenMemoryIsShort) {
  const DepthPolicy policy({28 * kMiB, 28 * kMiB}, {});
  EXPECT_EQ(policy.buffer_size(8 * kKiB, 4), 16 * kKiB);
  EXPECT_EQ(policy.buffer_size(8 * kKiB, 4096), 8 * kKiB + 64);
}

TEST(StagingLimits, ScaleWithTheMachine) {
  const auto budget = [](uint64_t total, uint64_t cpus, uint64_t available) {
    return staging_limits({.total = total, .available = available, .cpus = cpus}, {}).budget;
  };
  EXPECT_EQ(budget(512 * kGiB, 64, 500 * kGiB), kGiB);
  EXPECT_EQ(budget(128 * kGiB, 128, 120 * kGiB), 512 * kMiB);
  EXPECT_EQ(budget(kGiB, 128, kGiB), 64 * kMiB);
  EXPECT_EQ(budget(512 * kGiB, 64, 400 * kMiB), 100 * kMiB);
}

TEST(StagingLimits, LeaveTheProgramMostOfTheLockLimit) {
  MemoryFacts facts{.total = 64 * kGiB, .available = 64 * kGiB, .lockable = 8 * kMiB};
  EXPECT_EQ(staging_limits(facts, {}).full, 2 * kMiB);
  EXPECT_EQ(staging_limits(facts, kGiB).budget, 2 * kMiB);
  EXPECT_EQ(staging_limits(facts, kMiB).budget, kMiB);
  facts.locked_by_others = 7 * kMiB;
  EXPECT_EQ(staging_limits(facts, {}).budget, kMiB / 2);
}

}  // namespace
}  // namespace verbshim
