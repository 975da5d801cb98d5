// Kinds of address that the pool cannot connect to.

#include "tests/unit/fixture.h"

namespace verbshim::test {
namespace {

struct Refused {
  const char* name;
  sim::Link link;
  uint16_t pkey_index;
  const char* reason;
};

void PrintTo(const Refused& kind, std::ostream* out) { *out << kind.name; }

class RdRefusedAddress : public PluginTest, public testing::WithParamInterface<Refused> {
 protected:
  void SetUp() override {
    PluginTest::SetUp();
    sim::reset(2, {.link = GetParam().link});
  }

  static ibv_ah_attr route_of(const Node& node) {
    ibv_gid gid{};
    check(ibv_query_gid(node.device.context(), kPort, 0, &gid), "ibv_query_gid");
    ibv_port_attr port{};
    check(ibv_query_port(node.device.context(), kPort, &port), "ibv_query_port");
    ibv_ah_attr route = route_to(gid, 0);
    route.dlid = port.lid;
    return route;
  }

  static void join_partition(ibv_qp* qp) {
    ibv_qp_attr attr{};
    attr.pkey_index = GetParam().pkey_index;
    check(ibv_modify_qp(qp, &attr, IBV_QP_PKEY_INDEX), "ibv_modify_qp");
  }

  static ibv_wc_status send_one(const char* mode) {
    const ScopedEnv rd("VERBSHIM_RD", mode);
    const Datagrams from(0);
    const Datagrams to(1);
    set_state(from.qp.get(), IBV_QPS_RESET);
    ibv_qp_attr attr{};
    attr.qp_state = IBV_QPS_INIT;
    attr.port_num = kPort;
    attr.qkey = kQkey;
    const int init = IBV_QP_STATE | IBV_QP_PORT | IBV_QP_QKEY | IBV_QP_PKEY_INDEX;
    check(ibv_modify_qp(from.qp.get(), &attr, init), "ibv_modify_qp");
    join_partition(from.qp.get());
    set_state(from.qp.get(), IBV_QPS_RTR);
    attr.qp_state = IBV_QPS_RTS;
    check(ibv_modify_qp(from.qp.get(), &attr, IBV_QP_STATE | IBV_QP_SQ_PSN), "ibv_modify_qp");
    return from.send_to(to, route_of(to.node));
  }
};

TEST_P(RdRefusedAddress, FailsTheSendWithAReasonUnderRequire) {
  const std::string log = log_of([] { EXPECT_EQ(send_one("require"), IBV_WC_RETRY_EXC_ERR); });
  EXPECT_NE(log.find(GetParam().reason), std::string::npos) << log;
  EXPECT_EQ(sim::totals().ud_messages, 0);
}

TEST_P(RdRefusedAddress, GetsPlainUdUnderPrefer) {
  EXPECT_EQ(send_one("prefer"), IBV_WC_SUCCESS);
  EXPECT_EQ(sim::totals().ud_messages, 1);
}

TEST_P(RdRefusedAddress, IsRefusedToAnXrcSenderAsItConnects) {
  const ScopedEnv xrc("VERBSHIM_XRC", "always");
  const Node from(0);
  const Qp sender = make_qp(from.device.pd(), {.type = IBV_QPT_XRC_SEND, .send_cq = from.cq.get()});
  to_init(sender.get());
  join_partition(sender.get());
  ibv_qp_attr attr{};
  attr.qp_state = IBV_QPS_RTR;
  attr.path_mtu = IBV_MTU_1024;
  attr.ah_attr = route_of(Node(1));
  const int mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
  const std::string log =
      log_of([&] { EXPECT_EQ(ibv_modify_qp(sender.get(), &attr, mask), EHOSTUNREACH); });
  EXPECT_NE(log.find(GetParam().reason), std::string::npos) << log;
}

INSTANTIATE_TEST_SUITE_P(, RdRefusedAddress,
                         testing::Values(Refused{"roce_v1", sim::Link::roce_v1, 0, "RoCE v1"},
                                         Refused{"other_partition", sim::Link::infiniband, 1,
                                                 "P_Key index 0"}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace verbshim::test
