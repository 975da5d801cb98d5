// What the hooks change in a context, and one transfer through each engine.

#include "tests/unit/fixture.h"
#include "tests/unit/swarm.h"

namespace verbshim::test {
namespace {

template <class Function>
bool is_the_vendors(Function* function) {
  return is_in_the_device(reinterpret_cast<void*>(function));
}

bool has_plain_data_path(const Device& device) {
  const ibv_context_ops& ops = device.context()->ops;
  return is_the_vendors(ops.post_send) && is_the_vendors(ops.post_recv) &&
         is_the_vendors(ops.poll_cq) && is_the_vendors(ops.req_notify_cq);
}

using Hooking = PluginTest;

TEST_F(Hooking, PlainProgramGetsNoHookOnItsDataPathNoThreadAndNoQueue) {
  const Node node(0);
  const Qp qp = make_qp(node.device.pd(), {.send_cq = node.cq.get()});
  connect(qp.get(), address_of(qp.get()));
  EXPECT_GT(node.device.attributes().max_srq, 0);
  EXPECT_TRUE(has_plain_data_path(node.device));
  EXPECT_TRUE(plugin_threads().empty());
  EXPECT_EQ(sim::usage(), (sim::Usage{.pds = 1,
                                      .mrs = 1,
                                      .channels = 1,
                                      .cqs = 1,
                                      .qps = 1,
                                      .rc_qps = 1,
                                      .pinned_bytes = static_cast<int64_t>(node.buffer.size())}));
}

TEST_F(Hooking, ContextsOfOneDeviceAreIndependent) {
  SrqRig rig;
  const Device bystander("sim1");
  const ScopedEmulation none("off");
  const Device switched_off("sim1");
  rig.exchange(rig.connect());
  EXPECT_FALSE(has_plain_data_path(rig.to.device));
  EXPECT_TRUE(has_plain_data_path(bystander));
  EXPECT_TRUE(is_the_vendors(switched_off.context()->ops._compat_create_qp));
  EXPECT_EQ(error_of([&] { (void)switched_off.make_srq(1); }), EOPNOTSUPP);
}

TEST_F(Hooking, VendorsEventOpSeesOnlyItsOwnEventsAndObjects) {
  sim::reset(2, sim::mana);
  SrqRig rig;
  rig.post();
  const Connection& connection = rig.connect();
  post_send(connection.sender.get(), {.sge = rig.from.slot(0), .opcode = IBV_WR_RDMA_WRITE});
  std::map<ibv_event_type, ibv_qp*> events;
  for (int i = 0; i < 2; ++i) {
    const ibv_async_event event = next_async_event(rig.to.device.context());
    events[event.event_type] = event.element.qp;
  }
  EXPECT_EQ(events[IBV_EVENT_QP_ACCESS_ERR], connection.member.get());
  EXPECT_EQ(events[IBV_EVENT_QP_LAST_WQE_REACHED], connection.member.get());
  EXPECT_EQ(sim::totals().async_event_op_calls, 1);
}

TEST_F(Hooking, CarriesAReliableDatagram) {
  Swarm swarm(2, 1);
  swarm.send(0, 1, 100);
  swarm.drain();
  EXPECT_EQ(swarm.received(), 1);
  EXPECT_EQ(sim::totals().ud_messages, 0);
}

TEST_F(Hooking, CarriesAnXrcMessage) {
  XrcRig rig;
  rig.exchange(1, 100);
  EXPECT_GT(sim::totals().rc_messages, 0);
}

}  // namespace
}  // namespace verbshim::test
