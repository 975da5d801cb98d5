// What the plugin tells programs about a device, which many of them choose their mode by.

#include "tests/unit/fixture.h"

namespace verbshim::test {
namespace {

using Claims = PluginTest;

TEST_F(Claims, IwarpHasAnSrqOnlyForProgramsThatNeedOne) {
  sim::reset(2, sim::iwarp);
  SrqRig rig;
  const ibv_device_attr limits = rig.to.device.attributes();
  EXPECT_EQ(limits.max_srq, 0);
  EXPECT_GE(limits.max_srq_wr, 64);
  EXPECT_GE(limits.max_srq_sge, 1);
  rig.exchange(rig.connect());
}

TEST_F(Claims, IwarpReportsItsSrqWhenToldTo) {
  sim::reset(2, sim::iwarp);
  const ScopedEnv always("VERBSHIM_SRQ", "always");
  EXPECT_GT(Device().attributes().max_srq, 0);
}

}  // namespace
}  // namespace verbshim::test
