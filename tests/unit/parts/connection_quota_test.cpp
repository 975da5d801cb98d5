#include "emul/cm/connection_quota.h"

#include <gtest/gtest.h>

namespace verbshim {
namespace {

TEST(ConnectionQuota, IsSharedByThePoolsOfOneDeviceOnly) {
  ConnectionQuota first("shared0", 1, [] {});
  ConnectionQuota second("shared0", 2, [] {});
  ConnectionQuota elsewhere("shared1", 3, [] {});
  EXPECT_TRUE(first.take(1));
  EXPECT_FALSE(second.take(1));
  EXPECT_TRUE(elsewhere.take(1));
  first.give_back();
  EXPECT_TRUE(second.take(1));
  EXPECT_TRUE(first.is_shared_with(2));
  EXPECT_FALSE(first.is_shared_with(3));
  second.give_back();
  elsewhere.give_back();
}

TEST(ConnectionQuota, AsksOnlyAsManyHoldersAsItWantsSlots) {
  std::string woken;
  ConnectionQuota asker("asked0", 1, [&] { woken += 'a'; });
  const ConnectionQuota empty("asked0", 2, [&] { woken += 'b'; });
  ConnectionQuota first("asked0", 3, [&] { woken += 'c'; });
  ConnectionQuota second("asked0", 4, [&] { woken += 'd'; });
  for (ConnectionQuota* holder : {&asker, &first, &second}) ASSERT_TRUE(holder->take(3));
  asker.ask_others(1, 0);
  EXPECT_TRUE(first.was_asked());
  EXPECT_FALSE(first.was_asked());
  EXPECT_FALSE(second.was_asked());
  asker.ask_others(1, 3);
  EXPECT_EQ(woken, "cd");
  for (ConnectionQuota* holder : {&asker, &first, &second}) holder->give_back();
}

}  // namespace
}  // namespace verbshim
