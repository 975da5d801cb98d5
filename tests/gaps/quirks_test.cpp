// The emulation on devices that flush late, ignore a reset, or fill a CQ to its last entry.

#include "tests/unit/fixture.h"
#include "tests/unit/swarm.h"

namespace verbshim::test {
namespace {

using Quirks = PluginTest;

TEST_F(Quirks, ResetMemberLeavesTheOthersAlone) {
  for (const sim::Personality& personality : {sim::irdma, sim::erdma}) {
    sim::reset(2, personality);
    SrqRig rig;
    rig.post(32);
    const Connection& healthy = rig.connect();
    for (int round = 0; round < 20; ++round) {
      set_state(rig.connect().member.get(), IBV_QPS_RESET);
      // These take whatever buffers the reset has freed.
      for (int i = 0; i < 32; ++i) rig.send(healthy);
      for (int i = 0; i < 32; ++i) EXPECT_EQ(rig.receive().qp_num, healthy.member->qp_num);
      rig.post(32);
      rig.connections.pop_back();
    }
    while (const auto event = try_async_event(rig.to.device.context())) {
      EXPECT_NE(event->element.qp, healthy.member.get());
    }
  }
}

TEST_F(Quirks, DrainMarkerIsFlushedOnceAQueryHasShownTheError) {
  sim::reset(2, sim::irdma);
  SrqRig rig;
  ibv_qp* member = rig.connect().member.get();
  ASSERT_EQ(sim::kill_connections(2), 2);
  sleep_ms(5);
  ASSERT_EQ(state_of(member), IBV_QPS_ERR);
  post_send(member, {.id = 77});
  const ibv_wc wc = next_completion(rig.to.cq.get());
  EXPECT_EQ(wc.wr_id, 77);
  EXPECT_EQ(wc.status, IBV_WC_WR_FLUSH_ERR);
}

TEST_F(Quirks, DatagramsWorkWhereCreateQpCallsTheHookedVerb) {
  sim::reset(2, sim::ionic);
  Swarm swarm(2, 1);
  swarm.send(0, 1, 100);
  swarm.drain();
  EXPECT_EQ(swarm.received(), 1);
}

TEST_F(Quirks, EventsComeOnADeviceThatDoesNotLoopBack) {
  sim::reset(2, {.loops_back = false});
  SrqRig rig;
  const Connection& connection = rig.connect();
  for (int round = 0; round < 10; ++round) {
    rig.post();
    ASSERT_EQ(ibv_req_notify_cq(rig.to.cq.get(), 0), 0);
    rig.send(connection);
    EXPECT_EQ(next_cq_event(rig.to.channel.get(), 2000), rig.to.cq.get());
    rig.receive();
  }
}

TEST_F(Quirks, NotificationNeverTakesAnEntryThatTheProgramCountsAsFree) {
  sim::set_faults({.delayed = 1});
  SrqRig rig;
  const Cq cq = rig.to.device.make_cq(1, rig.to.channel.get());
  const Connection connection(
      rig.make_sender(), make_qp(rig.to.device.pd(), {.send_cq = cq.get(), .srq = rig.srq.get()}));
  for (int round = 0; round < scaled(100); ++round) {
    rig.post();
    ASSERT_EQ(ibv_req_notify_cq(cq.get(), 0), 0);
    rig.send(connection);
    next_success(cq.get());
    post_recv(connection.sender.get(), 0, rig.from.slot(0));
    post_send(connection.member.get(), {.sge = rig.to.slot(0)});
    for (int i = 0; i < 2; ++i) next_success(rig.from.cq.get());
    sleep_ms(1);
    next_success(cq.get());
    next_cq_event(rig.to.channel.get());
  }
  EXPECT_EQ(sim::totals().cq_overflows, 0);
}

TEST_F(Quirks, XrcReadWithMoreSgesThanTheDeviceReadsIsRefusedAtThePost) {
  sim::reset(2, sim::irdma);
  const XrcRig rig;
  const Qp sender = make_qp(rig.from.device.pd(),
                            {.type = IBV_QPT_XRC_SEND, .send_cq = rig.from.cq.get(), .sges = 2});
  connect(sender.get(), {rig.to.device.gid(), rig.receiver->qp_num});
  std::array sges{rig.from.slot(0, 8), rig.from.slot(1, 8)};
  ibv_send_wr read{};
  read.sg_list = sges.data();
  read.num_sge = 2;
  read.opcode = IBV_WR_RDMA_READ;
  ibv_send_wr* bad = nullptr;
  EXPECT_EQ(ibv_post_send(sender.get(), &read, &bad), EINVAL);
  read.num_sge = 1;
  EXPECT_EQ(ibv_post_send(sender.get(), &read, &bad), 0);
}

}  // namespace
}  // namespace verbshim::test
