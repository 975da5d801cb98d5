// Extended polling and resizing, which must be the same whether the device or the plugin has them.

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <future>

#include "tests/gaps/gap_rig.h"

namespace verbshim::test {
namespace {

using namespace std::chrono_literals;

class GapCqEx : public testing::Test {
 protected:
  void TearDown() override { rig.disconnect(); }

  std::vector<ibv_wc> await_batch(size_t most) {
    for (Deadline deadline;; deadline.pause("a completion")) {
      if (std::vector<ibv_wc> batch = cq.poll(most); !batch.empty()) return batch;
    }
  }

  GapRig rig;
  ExtendedCq cq{rig.device, rig.channel.get()};
};

TEST_F(GapCqEx, BatchThatEndsEarlyLosesNothing) {
  const auto& connection = rig.connect({.send_cq = cq.cq.get()});
  for (uint64_t number = 0; number < 40; ++number) rig.send_to_near_end(connection, number);
  for (uint64_t number = 0; number < 40;) {
    for (const ibv_wc& wc : await_batch(3)) rig.expect_at_near_end(wc, connection, number++);
    if (number < 40) rig.expect_at_near_end(next_completion(cq.cq.get()), connection, number++);
  }
  EXPECT_TRUE(cq.poll(1).empty());
}

TEST_F(GapCqEx, ReportsSendsAndFlushes) {
  const auto& connection = rig.connect({.send_cq = cq.cq.get()});
  rig.post_far_receives(connection, 7, 1);
  post_send(connection.near.get(), {.id = 7, .sge = rig.outgoing(7)});
  rig.expect_at_far_end(7);
  const ibv_wc sent = await_batch(1)[0];
  EXPECT_EQ(sent.wr_id, 7);
  EXPECT_EQ(sent.opcode, IBV_WC_SEND);

  post_recv(connection.near.get(), 8, rig.outgoing(8));
  set_state(connection.near.get(), IBV_QPS_ERR);
  const ibv_wc flushed = await_batch(1)[0];
  EXPECT_EQ(flushed.wr_id, 8);
  EXPECT_EQ(flushed.status, IBV_WC_WR_FLUSH_ERR);
  EXPECT_EQ(flushed.qp_num, connection.near->qp_num);
}

TEST_F(GapCqEx, QueuePairsAndEventsNameTheProgramsCq) {
  const auto& connection = rig.connect({.send_cq = cq.cq.get()});
  EXPECT_EQ(connection.near->send_cq, cq.cq.get());
  EXPECT_EQ(connection.near->recv_cq, cq.cq.get());
  for (uint64_t number = 0; number < 5; ++number) {
    ASSERT_EQ(ibv_req_notify_cq(cq.cq.get(), 0), 0);
    rig.send_to_near_end(connection, number);
    EXPECT_EQ(next_cq_event(rig.channel.get()), cq.cq.get());
    rig.expect_at_near_end(await_batch(1)[0], connection, number);
  }
  EXPECT_EQ(ibv_destroy_cq(cq.cq.get()), EBUSY);
}

TEST_F(GapCqEx, DestroyWaitsForTheAcknowledgementOfAnEvent) {
  ASSERT_EQ(ibv_req_notify_cq(cq.cq.get(), 0), 0);
  rig.send_to_near_end(rig.connect({.send_cq = cq.cq.get()}), 1);
  ibv_cq* fired = nullptr;
  void* context = nullptr;
  ASSERT_EQ(ibv_get_cq_event(rig.channel.get(), &fired, &context), 0);
  rig.disconnect();
  auto destroyed = std::async(std::launch::async, ibv_destroy_cq, cq.cq.release());
  EXPECT_EQ(destroyed.wait_for(kQuietMs * 1ms), std::future_status::timeout);
  ibv_ack_cq_events(fired, 1);
  EXPECT_EQ(destroyed.get(), 0);
}

TEST_F(GapCqEx, ServesMembersOfAnSrqBesidePlainQueuePairs) {
  const Srq srq = rig.device.make_srq(16);
  const auto& plain = rig.connect({.send_cq = cq.cq.get()});
  const auto& member = rig.connect({.send_cq = cq.cq.get(), .srq = srq.get()});
  for (uint64_t number = 0; number < 10; ++number) {
    const auto& connection = number % 2 == 0 ? member : plain;
    ASSERT_EQ(ibv_req_notify_cq(cq.cq.get(), 0), 0);
    rig.send_to_near_end(connection, number);
    EXPECT_EQ(next_cq_event(rig.channel.get()), cq.cq.get());
    rig.expect_at_near_end(await_batch(1)[0], connection, number);
  }
  rig.disconnect();
}

TEST_F(GapCqEx, ThreadsThatShareBatchesSeeEachCompletionOnce) {
  constexpr uint64_t kCount = 400;
  ibv_qp* sender =
      rig.connect(
             {.send_cq = cq.cq.get(), .send_depth = kCount, .send_ops = IBV_QP_EX_WITH_RDMA_WRITE})
          .near.get();
  std::vector<std::atomic<int>> seen(kCount);
  std::atomic<uint64_t> total = 0;
  const auto work = [&](uint64_t first) {
    ibv_qp_ex* qp = ibv_qp_to_qp_ex(sender);
    for (Deadline deadline; total != kCount; deadline.pause("every completion")) {
      if (first < kCount) {
        ibv_wr_start(qp);
        qp->wr_id = std::exchange(first, first + 2);
        qp->wr_flags = IBV_SEND_SIGNALED;
        ibv_wr_rdma_write(qp, rig.peer_memory.rkey(), rig.peer_memory.address());
        ibv_wr_set_sge(qp, rig.memory.mr()->lkey, rig.memory.address(), 8);
        check(ibv_wr_complete(qp), "ibv_wr_complete");
      }
      for (const ibv_wc& wc : cq.poll(2)) total += ++seen.at(wc.wr_id);
    }
  };
  auto other = std::async(std::launch::async, work, 1);
  work(0);
  other.get();
  EXPECT_EQ(std::count(seen.begin(), seen.end(), 1), kCount);
}

class GapCqResize : public testing::Test {
 protected:
  void SetUp() override { rig.cq = rig.device.make_cq(16, rig.channel.get()); }

  GapRig::Connection& connect(uint32_t depth) {
    return rig.connect({.send_cq = rig.cq.get(), .send_depth = depth, .recv_depth = depth});
  }
  void resize(int entries) const {
    check(ibv_resize_cq(rig.cq.get(), entries), "ibv_resize_cq");
    EXPECT_GE(rig.cq->cqe, entries);
  }

  GapRig rig;
};

TEST_F(GapCqResize, KeepsEveryCompletionInOrderAsQueuePairsAreAdded) {
  std::vector<const GapRig::Connection*> receivers;
  int entries = 16;
  for (const uint32_t depth : {8, 30, 100, 300}) {
    if (depth != 8) resize(entries += static_cast<int>(depth));
    const auto& connection = connect(depth);
    EXPECT_EQ(connection.near->recv_cq, rig.cq.get());
    for (uint32_t i = 0; i < depth; ++i) {
      rig.send_to_near_end(connection, receivers.size());
      receivers.push_back(&connection);
    }
    // Soft-RoCE's own resize loses a completion that comes during it.
    sleep_ms(5);
  }
  for (uint64_t number = 0; number < receivers.size(); ++number) {
    rig.expect_at_near_end(next_completion(rig.cq.get()), *receivers[number], number);
  }
  EXPECT_FALSE(try_completion(rig.cq.get()));
  EXPECT_FALSE(try_async_event(rig.device.context()));
}

TEST_F(GapCqResize, OlderQueuePairMayUseTheNewRoom) {
  constexpr uint64_t kCount = 200;
  const auto& connection = connect(kCount);
  resize(2 * kCount);
  rig.post_far_receives(connection, 0, kCount);
  for (uint64_t number = 0; number < kCount; ++number) {
    post_send(connection.near.get(), {.id = number, .sge = rig.outgoing(number)});
  }
  for (uint64_t number = 0; number < kCount; ++number) rig.expect_at_far_end(number);
  for (uint64_t number = 0; number < kCount; ++number) {
    ASSERT_EQ(next_success(rig.cq.get()).wr_id, number);
  }
  for (uint64_t number = 0; number < kCount; ++number) rig.send_to_near_end(connection, number);
  for (uint64_t number = 0; number < kCount; ++number) {
    rig.expect_at_near_end(next_completion(rig.cq.get()), connection, number);
  }
}

TEST_F(GapCqResize, ArmingFromBeforeCoversLaterQueuePairs) {
  const auto& older = connect(8);
  ASSERT_EQ(ibv_req_notify_cq(rig.cq.get(), 0), 0);
  resize(512);
  const auto& newer = connect(200);
  for (uint64_t number = 0; number < 6; ++number) {
    const auto& connection = number % 2 == 0 ? newer : older;
    rig.send_to_near_end(connection, number);
    EXPECT_EQ(next_cq_event(rig.channel.get()), rig.cq.get());
    rig.expect_at_near_end(next_completion(rig.cq.get()), connection, number);
    ASSERT_EQ(ibv_req_notify_cq(rig.cq.get(), 0), 0);
  }
}

TEST_F(GapCqResize, ServesMembersOfAnSrqFromBeforeAndAfter) {
  const Srq srq = rig.device.make_srq(100);
  const auto& older = rig.connect({.send_cq = rig.cq.get(), .srq = srq.get(), .send_depth = 8});
  resize(256);
  const auto& newer = rig.connect({.send_cq = rig.cq.get(), .srq = srq.get()});
  const auto receiver = [&](uint64_t number) -> auto& { return number < 10 ? older : newer; };
  ASSERT_EQ(ibv_req_notify_cq(rig.cq.get(), 0), 0);
  for (uint64_t number = 0; number < 100; ++number) rig.send_to_near_end(receiver(number), number);
  EXPECT_EQ(next_cq_event(rig.channel.get()), rig.cq.get());
  for (uint64_t number = 0; number < 100; ++number) {
    rig.expect_at_near_end(next_completion(rig.cq.get()), receiver(number), number);
  }
  rig.disconnect();
}

TEST_F(GapCqResize, RefusesASizeThatItsCompletionsDoNotFit) {
  const auto& connection = connect(8);
  resize(64);
  for (uint64_t number = 0; number < 8; ++number) rig.send_to_near_end(connection, number);
  sleep_ms(kQuietMs);
  EXPECT_EQ(ibv_resize_cq(rig.cq.get(), 2), EINVAL);
  EXPECT_EQ(ibv_resize_cq(rig.cq.get(), rig.device.attributes().max_cqe + 1), EINVAL);
  resize(10);
  for (uint64_t number = 0; number < 8; ++number) {
    rig.expect_at_near_end(next_completion(rig.cq.get()), connection, number);
  }
}

}  // namespace
}  // namespace verbshim::test
