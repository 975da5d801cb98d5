// What only a vendor's own provider can get wrong together with the plugin.
#include <gtest/gtest.h>
#include <malloc.h>

#include <string_view>

#include "tests/verbs/rig.h"

namespace verbshim::test {
namespace {

bool adapter_is(std::string_view prefix) {
  const char* adapter = std::getenv("MODEL_ADAPTER");
  return adapter != nullptr && std::string_view(adapter).starts_with(prefix);
}

// irdma flushes after the reset has returned, and erdma goes on receiving.
TEST(Provider, ResetMemberLeavesTheOthersAlone) {
  Rig rig;
  const Link healthy = rig.link();
  for (int round = 0; round < 20; ++round) {
    const Link doomed = rig.link();
    const std::vector<Entry> entries = rig.post_many(16, 256);
    set_state(doomed.member.get(), IBV_QPS_RESET);
    for (const Entry& entry : entries) rig.receive(entry, rig.send(healthy, 200));
    while (const auto event = try_async_event(rig.device.context())) {
      EXPECT_NE(event->element.qp, healthy.member.get());
    }
  }
}

TEST(Provider, CqHasTheSizeThatTheDeviceGaveIt) {
  const Device plain = open_plain_device();
  const Device device;
  const Channel channel = device.make_channel();
  for (const int entries : {1, 64, 255, 256, 4096}) {
    EXPECT_EQ(device.make_cq(entries, channel.get())->cqe, plain.make_cq(entries)->cqe);
  }
}

// irdma makes a protection domain while it opens, and frees the context if it gets none.
TEST(Provider, ContextThatFailedToOpenIsNeverReadAgain) {
  mallopt(M_PERTURB, 0xa5);
  for (int round = 0; round < 5; ++round) {
    {
      const ScopedEnv exhausted("MODEL_OUT_OF_PDS", "1");
      for (int i = 0; i <= round; ++i) EXPECT_ANY_THROW(Device());
    }
    Rig rig;
    rig.exchange(rig.link());
  }
  mallopt(M_PERTURB, 0);
}

// A queue pair in a thread domain takes no locks, and gets its rings from the domain's allocator.
TEST(Provider, MemberStaysOutOfAThreadDomain) {
  if (!adapter_is("ionic")) GTEST_SKIP() << "only ionic has thread domains";
  Rig rig;
  ibv_td_init_attr thread{};
  int rings = 0;
  ibv_parent_domain_init_attr attr{
      .pd = rig.device.pd(),
      .td = ibv_alloc_td(rig.device.context(), &thread),
      .comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT,
      .alloc =
          [](ibv_pd*, void* count, size_t, size_t, uint64_t) {
            ++*static_cast<int*>(count);
            return IBV_ALLOCATOR_USE_DEFAULT;
          },
      .free = [](ibv_pd*, void*, void*, uint64_t) {},
      .pd_context = &rings};
  Pd parent(ibv_alloc_parent_domain(rig.device.context(), &attr));
  ASSERT_NE(parent, nullptr);
  {
    const Link link = rig.link_to({.srq = rig.srq.get()}, {}, parent.get());
    EXPECT_EQ(rings, 0);
    EXPECT_EQ(link.member->pd, parent.get());
    rig.exchange(link);
    const Qp plain = make_qp(parent.get(), {.send_cq = rig.cq.get()});
    EXPECT_GT(rings, 0);
  }
  parent.reset();
  EXPECT_EQ(ibv_dealloc_td(attr.td), 0);
}

}  // namespace
}  // namespace verbshim::test
