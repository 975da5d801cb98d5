#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>

#include "tests/unit/rigs.h"

namespace sim {
void PrintTo(const Usage& usage, std::ostream* out);
void PrintTo(const Personality& personality, std::ostream* out);
}  // namespace sim

namespace verbshim::test {

// Starts with two fresh devices, and fails if anything is left behind or a CQ overflowed.
class PluginTest : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;
  void expect_nothing_left() const;

 private:
  size_t descriptors_ = 0;
};

class PersonalityTest : public PluginTest, public testing::WithParamInterface<sim::Personality> {
 protected:
  void SetUp() override;
};

#define FOR_EACH_PERSONALITY(suite)                                        \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(sim::personalities), \
                           testing::PrintToStringParamName())

bool is_in_the_device(const void* code);
std::string log_of(const std::function<void()>& action);
// The errno of the verb that failed in `action`, or 0.
int error_of(const std::function<void()>& action);
// `full`, or a tenth of it under a sanitizer or Valgrind.
int scaled(int full);
// A time-out for a setting, which is four times as long in those runs.
std::string stretched(int seconds);

}  // namespace verbshim::test
