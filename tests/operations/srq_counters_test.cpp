// What `verbshim stats` shows of an SRQ's members.

#include <unistd.h>

#include "tests/unit/fixture.h"
#include "tools/counter_reader.h"

namespace verbshim::test {
namespace {

class SrqCounters : public PluginTest {
 protected:
  static uint64_t shown(Counter Counters::*member) {
    const auto* field = std::ranges::find(kCounterFields, member, &CounterField::member);
    for (const tools::DeviceCounters& each : tools::read_counters(getpid()).devices) {
      if (each.device == "sim1") return each.values.at(field - kCounterFields.begin()).value();
    }
    throw std::logic_error("sim1 has no counters");
  }

  static void burst(SrqRig& rig, int messages) {
    for (int i = 0; i < messages; ++i) rig.send(rig.connections.front());
    for (int i = 0; i < messages; ++i) rig.receive();
    rig.post(messages);
  }
};

TEST_F(SrqCounters, FollowMembersThatHaveFullDepth) {
  SrqRig rig(16, 256);
  const uint64_t dry_before = shown(&Counters::ran_dry);
  rig.post(16);
  for (int i = 0; i < 3; ++i) rig.connect();
  for (int i = 0; i < 10; ++i) burst(rig, 16);
  EXPECT_EQ(shown(&Counters::members), 3);
  EXPECT_EQ(shown(&Counters::staged_depth), 3 * 16);
  EXPECT_EQ(shown(&Counters::rationed_members), 0);
  EXPECT_EQ(shown(&Counters::ran_dry), dry_before);
  rig.connections.pop_back();
  EXPECT_EQ(shown(&Counters::members), 2);
  EXPECT_EQ(shown(&Counters::staged_depth), 2 * 16);
  rig.connections.clear();
  EXPECT_EQ(shown(&Counters::members) + shown(&Counters::staged_depth), 0);
}

TEST_F(SrqCounters, ShowMembersWithOneBufferRunningDry) {
  const ScopedEnv budget("VERBSHIM_SRQ_BUDGET", "0");
  SrqRig rig(16);
  const uint64_t dry_before = shown(&Counters::ran_dry);
  rig.post(16);
  for (int i = 0; i < 3; ++i) rig.connect();
  EXPECT_EQ(shown(&Counters::staged_depth), 3);
  EXPECT_EQ(shown(&Counters::rationed_members), 3);
  EXPECT_EQ(shown(&Counters::ran_dry), dry_before);
  for (Deadline deadline; shown(&Counters::ran_dry) == dry_before; deadline.pause("dryness")) {
    burst(rig, 1);
  }
  EXPECT_LE(shown(&Counters::ran_dry) - dry_before, rig.received);
  rig.connections.clear();
  EXPECT_EQ(shown(&Counters::rationed_members), 0);
}

TEST_F(SrqCounters, ShowBurstsThatFillARationedMember) {
  const ScopedEnv budget("VERBSHIM_SRQ_BUDGET", "128K");
  SrqRig rig(64);
  const uint64_t dry_before = shown(&Counters::ran_dry);
  rig.post(64);
  rig.connect();
  ASSERT_GT(shown(&Counters::staged_depth), 1);
  rig.connect();
  for (Deadline deadline; shown(&Counters::ran_dry) == dry_before; deadline.pause("dryness")) {
    burst(rig, 64);
  }
  EXPECT_EQ(shown(&Counters::rationed_members), 2);
  EXPECT_LE(shown(&Counters::ran_dry) - dry_before, rig.received / 2);
}

}  // namespace
}  // namespace verbshim::test
