#pragma once

#include "emul/transport/frame_slab.h"
#include "emul/transport/wr_id.h"

namespace verbshim {

// Owns one of the device's own SRQs, and the frames that are posted on it for shared connections.
// The pool's lock guards it.
//
// A queue pair that is destroyed may take a frame with it, and nothing says which. So an SRQ that
// may have lost half of them is worn out, and gets them all back by being destroyed.
class FrameSrq {
 public:
  static constexpr uint32_t kIndex = UINT32_MAX;  // In a wr_id, in place of a connection's.
  static constexpr uint32_t kMaxFrames = 272;

  FrameSrq(const Device& device, Owned<ibv_srq> srq) : device_(device), srq_(std::move(srq)) {
    frames_.reserve(kMaxFrames);
  }

  [[nodiscard]] ibv_srq* get() const { return srq_.get(); }
  [[nodiscard]] std::span<const Frame> frames() const { return frames_; }
  [[nodiscard]] const std::byte* data_of(const ibv_wc& wc) const {
    return frames_[count_of(wc)].data;
  }
  [[nodiscard]] bool is_worn_out() const { return doubt_ > frames_.size() * kLostFrame / 2; }

  void add(const Frame& frame) {
    frames_.push_back(frame);
    post(frames_.size() - 1);
  }
  void post(uint16_t number) {
    const Frame& frame = frames_[number];
    sge_.addr = reinterpret_cast<uintptr_t>(frame.data);
    sge_.lkey = frame.lkey;
    wr_.wr_id = make_wr_id(kIndex, WorkKind::receive, number);
    ibv_recv_wr* bad = nullptr;
    if (device_.ops.post_srq_recv(srq_.get(), &wr_, &bad) != 0) doubt_ += kLostFrame;
  }
  // After both ends have drained a connection, only a late ack can be under way.
  void note_departure(bool was_drained) { doubt_ += was_drained ? 1 : kLostFrame; }
  Owned<ibv_srq> release() { return std::move(srq_); }

 private:
  static constexpr uint64_t kLostFrame = 16;

  const Device& device_;
  Owned<ibv_srq> srq_;
  std::vector<Frame> frames_;
  ibv_sge sge_{.addr = 0, .length = wire::kFrameBytes, .lkey = 0};
  ibv_recv_wr wr_{0, nullptr, &sge_, 1};
  uint64_t doubt_ = 0;  // The frames that may be lost, times kLostFrame.
};

}  // namespace verbshim
