// Threads, fork and exit in the program around the plugin.

#include <atomic>
#include <thread>

#include "tests/unit/fixture.h"
#include "tests/unit/swarm.h"

namespace verbshim::test {
namespace {

void in_parallel(int threads, const std::function<void(int)>& work) {
  std::vector<std::jthread> running;
  running.reserve(threads);
  for (int index = 0; index < threads; ++index) {
    running.emplace_back([&work, index] { EXPECT_NO_THROW(work(index)); });
  }
}

using Threads = PluginTest;

TEST_F(Threads, ShareOneSrqAndCq) {
  constexpr int kThreads = 4;
  const int each = scaled(5000);
  SrqRig rig;
  for (int i = 0; i < kThreads; ++i) rig.connect();
  rig.post(64);
  std::vector<std::atomic<int>> arrivals(static_cast<size_t>(kThreads) * each);
  std::atomic<int> left = kThreads * each;
  const auto take = [&] {
    const auto wc = try_completion(rig.to.cq.get());
    if (!wc) return false;
    EXPECT_TRUE(is_payload(rig.to.bytes(wc->wr_id, 64), wc->imm_data));
    ++arrivals.at(wc->imm_data);
    --left;
    post_recv(rig.srq.get(), wc->wr_id, rig.to.slot(wc->wr_id));
    return true;
  };
  std::array<std::atomic<bool>, kThreads> sending{};
  const auto help = [&](Deadline& deadline) {
    if (const auto sent = try_completion(rig.from.cq.get())) sending.at(sent->wr_id) = false;
    if (!take()) deadline.pause("the other threads");
  };
  in_parallel(kThreads, [&](int index) {
    for (int number = index * each; number < (index + 1) * each; ++number) {
      fill_payload(rig.from.bytes(index, 64), number);
      sending.at(index) = true;
      post_send(rig.connections[index].sender.get(), {.id = static_cast<uint64_t>(index),
                                                      .sge = rig.from.slot(index, 64),
                                                      .opcode = IBV_WR_SEND_WITH_IMM,
                                                      .immediate = static_cast<uint32_t>(number)});
      for (Deadline deadline; sending.at(index);) help(deadline);
    }
    for (Deadline deadline; left != 0;) help(deadline);
  });
  EXPECT_EQ(std::count(arrivals.begin(), arrivals.end(), 1), std::ssize(arrivals));
}

TEST_F(Threads, ObjectsComeAndGoUnderTraffic) {
  SrqRig rig;
  const Connection& connection = rig.connect();
  std::atomic<bool> done = false;
  in_parallel(4, [&](int index) {
    if (index == 0) {
      EXPECT_NO_THROW(for (int i = 0; i < scaled(10'000); ++i) rig.exchange(connection));
      done = true;
    }
    while (!done) {
      const Buffer memory(rig.to.device.pd(), 4096);
      const Srq own = rig.to.device.make_srq(4);
      post_recv(own.get(), 0, memory.sge());
      ibv_srq* srq = index == 1 ? rig.srq.get() : own.get();
      const Cq cq = rig.to.device.make_cq(16, rig.to.channel.get());
      const Qp qp = make_qp(rig.to.device.pd(),
                            {.send_cq = index == 2 ? cq.get() : rig.to.cq.get(), .srq = srq});
      connect(qp.get(), address_of(qp.get()));
      set_state(qp.get(), IBV_QPS_ERR);
      std::this_thread::yield();
    }
  });
}

TEST_F(Threads, OpenAndCloseDevicesAtOnce) {
  in_parallel(4, [](int /*index*/) {
    for (int round = 0; round < scaled(50); ++round) {
      SrqRig rig(8);
      rig.exchange(rig.connect());
    }
  });
}

TEST_F(Threads, ShareOnePoolAmongRdEndpoints) {
  constexpr int kThreads = 4;
  const ScopedEnv rd("VERBSHIM_RD", "require");
  const ScopedEnv pool("VERBSHIM_POOL_SIZE", "2");
  const std::array devices{Device("sim0"), Device("sim1")};
  in_parallel(kThreads, [&](int index) {
    for (int round = 0; round < scaled(20); ++round) {
      const Device& from = devices.at(index % 2);
      const Device& to = devices.at(1 - index % 2);
      const std::array cqs{from.make_cq(), to.make_cq()};
      const std::array buffers{Buffer(from.pd(), 32 << 10), Buffer(to.pd(), 32 << 10)};
      const Ah ah = from.make_ah(to.gid());
      const Qp sender = make_qp(from.pd(), {.type = IBV_QPT_UD, .send_cq = cqs[0].get()});
      const Qp receiver = make_qp(to.pd(), {.type = IBV_QPT_UD, .send_cq = cqs[1].get()});
      activate_ud(sender.get());
      activate_ud(receiver.get());
      for (int number = 0; number < 50; ++number) {
        const size_t length = number == 40 ? 20'000 : 64;
        fill_payload(buffers[0].bytes(0, length), number);
        post_send(sender.get(),
                  {.sge = buffers[0].sge(0, length), .ah = ah.get(), .qpn = receiver->qp_num});
        post_recv(receiver.get(), 0, buffers[1].sge());
        next_success(cqs[1].get());
        next_success(cqs[0].get());
        check_payload(buffers[1].bytes(kGrhSize, length), number);
      }
    }
  });
}

using Process = PluginTest;

TEST_F(Process, ExitsWithObjectsOpen) {
  EXPECT_EQ(run_in_child([] {
              static auto* const rig = new SrqRig;
              rig->exchange(rig->connect());
              rig->post();
              rig->send(rig->connections.front());
            }),
            0);
}

TEST_F(Process, ExitsWithDatagramsUnderWay) {
  EXPECT_EQ(run_in_child([] {
              static auto* const swarm = new Swarm(2, 1);
              for (int i = 0; i < 20; ++i) swarm->send(0, 1);
            }),
            0);
}

TEST_F(Process, ChildLeavesTheParentsPoolAlone) {
  Swarm swarm(2, 1);
  for (int round = 0; round < 5; ++round) {
    swarm.send(0, 1);
    EXPECT_EQ(run_in_child([] {}), 0);
    swarm.drain();
  }
}

TEST_F(Process, ChildrenDoNotDisturbTheParent) {
  SrqRig rig;
  const Connection& connection = rig.connect();
  for (int round = 0; round < scaled(20); ++round) {
    rig.exchange(connection);
    EXPECT_EQ(run_in_child([] {}), 0);
// Neither can start a thread in the child of a threaded process.
#if !defined(__SANITIZE_THREAD__) && !defined(UNDER_QEMU_USER)
    EXPECT_EQ(run_in_child([] {
                SrqRig own;
                own.exchange(own.connect());
              }),
              0);
#endif
    rig.post();
    ASSERT_EQ(ibv_req_notify_cq(rig.to.cq.get(), 0), 0);
    rig.send(connection);
    next_cq_event(rig.to.channel.get());
    rig.receive();
  }
}

}  // namespace
}  // namespace verbshim::test
