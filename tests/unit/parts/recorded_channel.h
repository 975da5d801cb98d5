#pragma once

#include <gtest/gtest.h>

#include "emul/transport/frame_channel.h"

namespace verbshim {

// An open frame channel on a device that only records what is posted.
class RecordedChannel : public testing::Test {
 protected:
  static constexpr uint8_t kDepth = wire::kMinDepth;

  struct Posted {
    std::vector<wire::FrameHeader> headers;
    std::vector<bool> signalled;
    size_t receives = 0;
    int error = 0;  // What the next sends return.
  };

  void SetUp() override {
    FrameSlab::Chunks chunk;
    chunk.emplace_back(device_, &pd_, FrameSlab::kChunkBytes);
    slab_.add(chunk);
    ring_.attach(slab_, nullptr);
    qp_.qp_context = &posted_;
    ASSERT_TRUE(ring_.start(Owned<ibv_qp>(&qp_, {[](ibv_qp*) { return 0; }})));
    ASSERT_TRUE(ring_.take_credit(kDepth));
    channel_.enter(FrameChannel::State::open);
  }

  bool send_empty_frame() { return channel_.send_frame(ring_.short_frame()); }

  static DeviceOps recording_ops() {
    DeviceOps ops{};
    ops.reg_mr = [](ibv_pd*, void*, size_t, uint64_t, int) { return new ibv_mr{}; };
    ops.dereg_mr = [](ibv_mr* region) { return delete region, 0; };
    ops.post_recv = [](ibv_qp* qp, ibv_recv_wr*, ibv_recv_wr**) {
      ++static_cast<Posted*>(qp->qp_context)->receives;
      return 0;
    };
    ops.post_send = [](ibv_qp* qp, ibv_send_wr* wr, ibv_send_wr**) {
      auto& posted = *static_cast<Posted*>(qp->qp_context);
      posted.headers.push_back(*reinterpret_cast<wire::FrameHeader*>(wr->sg_list->addr));
      posted.signalled.push_back((wr->send_flags & IBV_SEND_SIGNALED) != 0);
      return posted.error;
    };
    return ops;
  }

  static ibv_context context_of(ibv_device& device) {
    ibv_context context{};
    context.device = &device;
    return context;
  }

  Posted posted_;
  ibv_device kernel_device_{};
  ibv_context context_ = context_of(kernel_device_);
  ibv_pd pd_{&context_, 0};
  ibv_qp qp_{};
  Device device_{&context_, recording_ops()};
  int wakes_ = 0;
  Housekeeping housekeeping_{[this] { ++wakes_; }};
  FrameSlab slab_;
  FrameChannel channel_{device_, housekeeping_, 0};
  FrameRing& ring_ = channel_.ring;
};

}  // namespace verbshim
