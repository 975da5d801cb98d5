#include "emul/cm/listeners.h"

#include <gtest/gtest.h>

namespace verbshim {
namespace {

// Peers work these out for themselves, so they are part of the wire format.
TEST(Listeners, PortsOfANumberAreSpreadOverTheRange) {
  const PortRange range{20480, 28671};
  EXPECT_EQ(port_for(range, 17, 0), 20497);
  EXPECT_EQ(port_for(range, 17, 1), 22546);
  EXPECT_EQ(port_for(range, 0xffffff, 0), 28671);
  EXPECT_EQ(port_for(range, 0xffffff, 3), 26626);
  EXPECT_EQ(port_for({7, 7}, 17, 3), 7);
}

}  // namespace
}  // namespace verbshim
