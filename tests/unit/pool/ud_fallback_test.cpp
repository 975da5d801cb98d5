#include "tests/unit/pool/mock_peer.h"

namespace verbshim::test {
namespace {

using PoolUdFallback = PoolTest;

TEST_F(PoolUdFallback, QueuePairInAGroupCannotBeDestroyedAndGoesOnWorking) {
  const ibv_gid group{.raw = {0xff, 0x0e, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}};
  const Datagrams member(0);
  const Datagrams other(1);
  check(ibv_attach_mcast(member.qp.get(), &group, 0), "ibv_attach_mcast");
  ASSERT_EQ(ibv_destroy_qp(member.qp.get()), EBUSY);

  EXPECT_EQ(other.send_to(member, route_to(member.node.device.gid())), IBV_WC_SUCCESS);
  EXPECT_EQ(member.send_to(other, route_to(other.node.device.gid())), IBV_WC_SUCCESS);
  const Ah to_group = member.node.device.make_ah(group);
  post_recv(member.qp.get(), 1, member.node.slot(1));
  post_send(member.qp.get(),
            {.sge = member.node.slot(0, 8), .ah = to_group.get(), .qpn = 0xffffff});
  next_success(member.node.cq.get());
  next_success(member.node.cq.get());
  EXPECT_EQ(sim::totals().ud_messages, 1);
  check(ibv_detach_mcast(member.qp.get(), &group, 0), "ibv_detach_mcast");
}

TEST_F(PoolUdFallback, CarriesMessagesToAPeerWithoutRdUnderPrefer) {
  const ScopedEnv off("VERBSHIM_RD", "off");
  const Datagrams plain(1);
  const ScopedEnv prefer("VERBSHIM_RD", "prefer");
  const Datagrams from(0);
  EXPECT_EQ(from.send_to(plain, route_to(plain.node.device.gid())), IBV_WC_SUCCESS);
  EXPECT_EQ(sim::totals().ud_messages, 1);
}

}  // namespace
}  // namespace verbshim::test
