// The other tests rely on the simulated device being as strict as a real one.

#include <gtest/gtest.h>

#include "tests/sim/sim.h"
#include "tests/unit/cm_peer.h"

namespace verbshim::test {
namespace {

struct End {
  End(const char* name, ibv_qp_type type) : device(name) {
    qp = make_qp(device.pd(), {.type = type, .send_cq = cq.get()});
  }
  Device device;
  Channel channel = device.make_channel();
  Cq cq = device.make_cq(4, channel.get());
  Buffer buffer{device.pd(), 4096};
  Qp qp;
};

struct Pair {
  explicit Pair(const sim::Personality& personality = sim::plain, ibv_qp_type type = IBV_QPT_RC)
      : a((sim::reset(2, personality), "sim0"), type), b("sim1", type) {}
  void send(unsigned flags = 0) const {
    post_send(a.qp.get(), {.sge = a.buffer.sge(0, 100), .flags = IBV_SEND_SIGNALED | flags});
  }
  void receive() const { post_recv(b.qp.get(), 7, b.buffer.sge()); }
  [[nodiscard]] ibv_wc_status send_status() const { return next_completion(a.cq.get()).status; }
  ScopedEmulation none{"off"};
  End a;
  End b;
};

TEST(Simulator, SenderWaitsForAReceiveUnderLoss) {
  const Pair pair;
  sim::set_faults({.loss = 0.5});
  connect_pair(pair.a.qp.get(), pair.b.qp.get());
  fill_payload(pair.a.buffer.bytes(), 1);
  pair.send();
  EXPECT_FALSE(try_completion(pair.a.cq.get(), 5));
  pair.receive();
  EXPECT_EQ(next_success(pair.b.cq.get()).byte_len, 100);
  EXPECT_TRUE(is_payload(pair.b.buffer.bytes(0, 100), 1));
  EXPECT_EQ(pair.send_status(), IBV_WC_SUCCESS);
}

TEST(Simulator, RetriesRunOut) {
  for (const bool link_up : {true, false}) {
    const Pair pair;
    connect_pair(pair.a.qp.get(), pair.b.qp.get(), {.rnr_retry = 2, .timeout = 5});
    sim::set_link(1, link_up);
    pair.send();
    pair.send();
    EXPECT_EQ(pair.send_status(), link_up ? IBV_WC_RNR_RETRY_EXC_ERR : IBV_WC_RETRY_EXC_ERR);
    EXPECT_EQ(pair.send_status(), IBV_WC_WR_FLUSH_ERR);
  }
}

TEST(Simulator, BadKeyFailsBothEnds) {
  const Pair pair;
  connect_pair(pair.a.qp.get(), pair.b.qp.get());
  post_send(pair.a.qp.get(), {.sge = pair.a.buffer.sge(),
                              .opcode = IBV_WR_RDMA_WRITE,
                              .remote_address = pair.b.buffer.address(1),
                              .rkey = pair.b.buffer.rkey()});
  EXPECT_EQ(pair.send_status(), IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(next_async_event(pair.b.device.context()).element.qp, pair.b.qp.get());
}

TEST(Simulator, ArmingAndOverflow) {
  Pair pair;
  connect_pair(pair.a.qp.get(), pair.b.qp.get());
  ASSERT_EQ(ibv_req_notify_cq(pair.b.cq.get(), 1), 0);
  for (int i = 0; i < 5; ++i) {
    pair.receive();
    pair.send(i == 3 ? IBV_SEND_SOLICITED : 0);
    next_success(pair.a.cq.get());
    EXPECT_EQ(is_readable(pair.b.channel->fd, 0), i >= 3);
  }
  EXPECT_EQ(next_async_event(pair.b.device.context()).event_type, IBV_EVENT_CQ_ERR);
  pair.b.qp.reset();
  pair.b.cq.reset();
  EXPECT_FALSE(is_readable(pair.b.channel->fd, 0));
}

TEST(Simulator, DatagramCanBeAnswered) {
  const Pair pair(sim::plain, IBV_QPT_UD);
  activate_ud(pair.a.qp.get());
  activate_ud(pair.b.qp.get());
  pair.receive();
  const Ah there = pair.a.device.make_ah(pair.b.device.gid());
  post_send(pair.a.qp.get(), {.ah = there.get(), .qpn = pair.b.qp->qp_num});
  ibv_wc wc = next_success(pair.b.cq.get());
  ibv_ah_attr back{};
  ASSERT_EQ(ibv_init_ah_from_wc(pair.b.device.context(), kPort, &wc,
                                reinterpret_cast<ibv_grh*>(pair.b.buffer.data()), &back),
            0);
  EXPECT_EQ(back.grh.dgid.global.interface_id, pair.a.device.gid().global.interface_id);
}

TEST(Simulator, ConnectionManagerConnectsAndRejects) {
  const Pair pair;
  CmPeer client(0, RDMA_PS_IB);
  CmPeer server(1, RDMA_PS_IB);
  client.request(pair.a.qp.get(), 1, 99);
  EXPECT_EQ(client.next_event().status, 8);
  client.request(pair.a.qp.get(), 1, server.listen());
  EXPECT_EQ(server.next_event().data.size(), 56);
  server.reject(std::array<uint8_t, 1>{42});
  const CmEvent rejection = client.next_event();
  EXPECT_EQ(rejection.status, 28);
  EXPECT_EQ(rejection.data.at(0), 42);

  CmLink link(pair.a.qp.get(), pair.b.qp.get());
  EXPECT_EQ(link.server.next_event().type, RDMA_CM_EVENT_ESTABLISHED);
  pair.receive();
  pair.send();
  EXPECT_EQ(pair.send_status(), IBV_WC_SUCCESS);
  link.client.hang_up();
  EXPECT_EQ(link.server.next_event().type, RDMA_CM_EVENT_DISCONNECTED);
}

TEST(Simulator, IwarpEndsAConnectionThatHasNoReceive) {
  const Pair pair(sim::iwarp);
  CmLink link(pair.a.qp.get(), pair.b.qp.get());
  pair.receive();
  pair.send();
  pair.send();
  EXPECT_EQ(pair.send_status(), IBV_WC_SUCCESS);
  EXPECT_EQ(pair.send_status(), IBV_WC_WR_FLUSH_ERR);
  EXPECT_EQ(state_of(pair.b.qp.get()), IBV_QPS_ERR);
  EXPECT_EQ(link.client.next_event().type, RDMA_CM_EVENT_DISCONNECTED);
}

}  // namespace
}  // namespace verbshim::test
