// RD on the model of InfiniBand, which has no IP addresses.

#include "tests/unit/fixture.h"

namespace verbshim::test {
namespace {

class RdOnInfiniband : public PluginTest {
 protected:
  void SetUp() override {
    PluginTest::SetUp();
    sim::reset(3, sim::infiniband);
  }

  static ibv_ah_attr by_lid(uint16_t lid) {
    ibv_ah_attr route{};
    route.dlid = lid;
    route.port_num = kPort;
    return route;
  }
  static ibv_ah_attr by_lid(const Datagrams& peer) {
    ibv_port_attr port{};
    check(ibv_query_port(peer.node.device.context(), kPort, &port), "ibv_query_port");
    return by_lid(port.lid);
  }
  static ibv_ah_attr by_gid(const Datagrams& peer) {
    ibv_ah_attr route = route_to(peer.node.device.gid(0), 0);
    route.dlid = by_lid(peer).dlid;
    return route;
  }

 private:
  const ScopedEnv rd_{"VERBSHIM_RD", "require"};
};

TEST_F(RdOnInfiniband, PeerIsReachedByGidAndByLidOverOneConnection) {
  const Datagrams from(0);
  const Datagrams to(1);
  const int64_t before = sim::usage(0).rc_qps;
  EXPECT_EQ(from.send_to(to, by_lid(to)), IBV_WC_SUCCESS);
  EXPECT_EQ(from.send_to(to, by_gid(to)), IBV_WC_SUCCESS);
  EXPECT_EQ(to.send_to(from, by_lid(from)), IBV_WC_SUCCESS);
  for (Deadline deadline; sim::usage(0).rc_qps != before + 1;) deadline.pause("one connection");
  EXPECT_EQ(sim::totals().ud_messages, 0);
}

TEST_F(RdOnInfiniband, GidOfALidIsAskedForOnce) {
  const Datagrams from(0);
  const Datagrams to(1);
  for (int i = 0; i < 10; ++i) ASSERT_EQ(from.send_to(to, by_lid(to)), IBV_WC_SUCCESS);
  EXPECT_EQ(sim::totals().connection_requests, 2);
}

TEST_F(RdOnInfiniband, CompletionNamesTheSenderSoThatAReplyFindsIt) {
  const Datagrams from(2);
  const Datagrams to(1);
  post_recv(to.qp.get(), 0, to.node.slot(0));
  ibv_ah_attr route = by_lid(to);
  const Ah ah(check(ibv_create_ah(from.node.device.pd(), &route), "ibv_create_ah"));
  post_send(from.qp.get(), {.sge = from.node.slot(0, 8), .ah = ah.get(), .qpn = to.qp->qp_num});
  ibv_wc wc = next_success(to.node.cq.get());
  next_success(from.node.cq.get());
  EXPECT_EQ(wc.slid, by_lid(from).dlid);

  ibv_ah_attr reply{};
  auto* grh = reinterpret_cast<ibv_grh*>(to.node.bytes(0, kGrhSize).data());
  ASSERT_EQ(ibv_init_ah_from_wc(to.node.device.context(), kPort, &wc, grh, &reply), 0);
  EXPECT_EQ(reply.dlid, wc.slid);
  EXPECT_EQ(to.send_to(from, reply), IBV_WC_SUCCESS);
}

TEST_F(RdOnInfiniband, PeerWithoutRdGetsPlainUdByItsLid) {
  const ScopedEnv prefer("VERBSHIM_RD", "prefer");
  const Datagrams from(0);
  const ScopedEnv off("VERBSHIM_RD", "off");
  const Datagrams to(1);
  EXPECT_EQ(from.send_to(to, by_lid(to)), IBV_WC_SUCCESS);
  EXPECT_EQ(sim::totals().ud_messages, 1);
}

TEST_F(RdOnInfiniband, LidThatNobodyHasFailsTheSend) {
  const ScopedEnv timeout("VERBSHIM_RD_TIMEOUT", "200ms");
  const ScopedEnv quiet("VERBSHIM_LOG", "error");
  const Datagrams from(0);
  const Datagrams to(1);
  EXPECT_EQ(from.send_to(to, by_lid(99)), IBV_WC_RETRY_EXC_ERR);
}

// Each router forwards one way, so the acks get through only if the passive end finds its own path.
TEST_F(RdOnInfiniband, PathAcrossSubnetsMayDifferEachWay) {
  sim::reset(2, {.link = sim::Link::infiniband, .is_routed = true});
  const Datagrams west(0);
  const Datagrams east(1);
  EXPECT_EQ(west.send_to(east, by_gid(east)), IBV_WC_SUCCESS);
  EXPECT_EQ(east.send_to(west, by_gid(west)), IBV_WC_SUCCESS);
  EXPECT_EQ(sim::totals().connection_requests, 1);
}

}  // namespace
}  // namespace verbshim::test
