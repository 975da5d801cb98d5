#include "emul/transport/housekeeping.h"

#include <gtest/gtest.h>

namespace verbshim {
namespace {

TEST(Housekeeping, WakesTheThreadOnceForManyRequests) {
  int wakes = 0;
  int passes = 0;
  Housekeeping housekeeping([&] { ++wakes; });
  housekeeping.request();
  housekeeping.request();
  for (int i = 0; i < 2; ++i) EXPECT_EQ(housekeeping.run_if_due(Time{}, [&] { ++passes; }), kNever);
  EXPECT_EQ(wakes, 1);
  EXPECT_EQ(passes, 1);
}

TEST(Housekeeping, IsDueAtTheEarliestTimeThatAPassAskedFor) {
  Housekeeping housekeeping([] {});
  housekeeping.request();
  const auto pass = [&] {
    for (const auto delay : {3s, 1s, 2s}) housekeeping.schedule(Time{delay});
  };
  EXPECT_EQ(housekeeping.run_if_due(Time{}, pass), Time{1s});
  EXPECT_EQ(housekeeping.run_if_due(Time{1s - 1ns}, [] {}), Time{1s});
  EXPECT_EQ(housekeeping.run_if_due(Time{1s}, [] {}), kNever);
}

TEST(Housekeeping, StaysDueAfterAPassThatThrows) {
  Housekeeping housekeeping([] {});
  housekeeping.request();
  EXPECT_THROW(housekeeping.run_if_due(Time{}, [] { throw std::bad_alloc(); }), std::bad_alloc);
  bool ran = false;
  housekeeping.run_if_due(Time{}, [&] { ran = true; });
  EXPECT_TRUE(ran);
}

}  // namespace
}  // namespace verbshim
