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

TEST_F(Claims, DeviceWithoutRcIsGivenNothing) {
  sim::reset(2, {.has_rc = false});
  const ScopedEnv rd("VERBSHIM_RD", "prefer");
  const Datagrams from(0);
  const Datagrams to(1);
  const ibv_device_attr limits = from.node.device.attributes();
  EXPECT_EQ(limits.max_srq, 0);
  EXPECT_EQ(limits.device_cap_flags & IBV_DEVICE_XRC, 0);
  EXPECT_EQ(error_of([&] { (void)from.node.device.make_srq(1); }), EOPNOTSUPP);
  EXPECT_EQ(from.send_to(to, route_to(to.node.device.gid())), IBV_WC_SUCCESS);
}

TEST_F(Claims, SrqThatIsOnlyReportedIsEmulated) {
  for (const sim::SrqClaim claim : {sim::SrqClaim::without_sges, sim::SrqClaim::refused}) {
    sim::reset(2, {.srq_claim = claim});
    SrqRig rig;
    EXPECT_GE(rig.to.device.attributes().max_srq_sge, 1);
    rig.exchange(rig.connect());
  }
}

TEST_F(Claims, CqHasTheSizeThatTheDeviceGaveIt) {
  const Node node(0);
  EXPECT_EQ(node.device.make_cq(256)->cqe, 256);
  EXPECT_EQ(node.device.make_cq(256, node.channel.get())->cqe, 256);
}

TEST_F(Claims, OffLeavesEachGapOpen) {
  sim::reset(2, sim::mana);
  const ScopedEmulation none("off");
  const ScopedEnv srq("VERBSHIM_SRQ", "auto");
  const Node node(0);
  ibv_cq_init_attr_ex extended{};
  extended.cqe = 1;
  EXPECT_EQ(ibv_create_cq_ex(node.device.context(), &extended), nullptr);
  EXPECT_EQ(ibv_resize_cq(node.cq.get(), 2 * node.cq->cqe), EOPNOTSUPP);
  const auto make = [&](uint64_t ops) {
    return make_qp(node.device.pd(),
                   {.send_cq = node.cq.get(), .inline_bytes = 64, .send_ops = ops});
  };
  EXPECT_EQ(error_of([&] { make(IBV_QP_EX_WITH_SEND); }), EOPNOTSUPP);
  const int64_t regions = sim::usage().mrs;
  const Qp qp = make(0);
  EXPECT_EQ(sim::usage().mrs, regions);
  EXPECT_EQ(error_of([&] { state_of(qp.get()); }), EOPNOTSUPP);
}

TEST_F(Claims, WhatOnlyTheDeviceCouldDoIsStillRefused) {
  sim::reset(2, sim::mana);
  const Node node(0);
  ibv_cq_init_attr_ex extended{};
  extended.cqe = 1;
  extended.wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
  EXPECT_EQ(ibv_create_cq_ex(node.device.context(), &extended), nullptr);
  EXPECT_EQ(errno, EOPNOTSUPP);
  const auto error_for = [&](uint32_t inline_bytes, uint64_t ops) {
    return error_of([&] {
      make_qp(node.device.pd(),
              {.send_cq = node.cq.get(), .inline_bytes = inline_bytes, .send_ops = ops});
    });
  };
  EXPECT_EQ(error_for(0, IBV_QP_EX_WITH_TSO), EOPNOTSUPP);
  EXPECT_EQ(error_for(1024, 0), 0);
  EXPECT_EQ(error_for(1025, 0), EINVAL);
}

}  // namespace
}  // namespace verbshim::test
