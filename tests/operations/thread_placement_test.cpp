#include "common/thread_placement.h"

#include <gtest/gtest.h>

#include <vector>

namespace verbshim {
namespace {

uint64_t chosen_mask(uint64_t own, const std::vector<ProgramThread>& threads) {
  return choose_cpus(own, threads).to_ullong();
}

TEST(AutomaticPlacement, LeavesAChoiceOfCpusToTheScheduler) {
  EXPECT_EQ(chosen_mask(0b0011, {{0b0011, true}, {0b1111, false}}), 0b0011U);
}

TEST(AutomaticPlacement, StaysInAProcessThatWasGivenOneCpu) {
  EXPECT_EQ(chosen_mask(0b0100, {{0b0100, true}, {0b0100, false}}), 0b0100U);
  EXPECT_EQ(chosen_mask(0b0100, {}), 0b0100U);
}

TEST(AutomaticPlacement, PrefersCpusToWhichNoThreadIsPinned) {
  EXPECT_EQ(chosen_mask(0b0001, {{0b0001, true}, {0b0010, false}, {0b1111, false}}), 0b1100U);
}

TEST(AutomaticPlacement, JoinsAPinnedThreadOnlyIfItSleeps) {
  EXPECT_EQ(chosen_mask(0b0001, {{0b0001, true}, {0b0010, true}, {0b0100, false}}), 0b0100U);
  EXPECT_EQ(chosen_mask(0b0001, {{0b0001, true}, {0b0010, true}, {0b0011, false}}), 0b0001U);
}

}  // namespace
}  // namespace verbshim
