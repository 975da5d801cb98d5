#include "emul/transport/frame_ring.h"

namespace verbshim {

void FrameRing::attach(FrameSlab& slab, FrameSrq* srq) {
  slab_ = &slab;
  srq_ = srq;
  slots_ = slab.take();
  set_depth(wire::kMinDepth);
}

bool FrameRing::start(Owned<ibv_qp> qp, uint8_t receives) {
  qp_ = std::move(qp);
  recv_sge_.length = wire::kFrameBytes;
  send_wr_.wr_id = make_wr_id(index, WorkKind::frame);
  send_wr_.sg_list = &send_sge_;
  send_wr_.num_sge = 1;
  send_wr_.opcode = IBV_WR_SEND;
  recv_wr_ = {make_wr_id(index, WorkKind::receive), nullptr, &recv_sge_, 1};
  announced_ = receives;
  return fill(receives);
}

void FrameRing::detach() {
  slab_->give_back(slots_);
  while (own_taken_ != own_end_) slab_->give_back(own_[own_taken_++ % kSlots]);
  for (Frame& frame : long_frames_) {
    if (frame.data != nullptr) slab_->give_back(std::exchange(frame, {}));
  }
  slab_ = nullptr;
  srq_ = nullptr;
}

void FrameRing::set_depth(uint8_t depth) {
  depth_ = depth;
  while (srq_ == nullptr && uint8_t(own_end_ - own_taken_) < depth) {
    own_[own_end_++ % kSlots] = slab_->take();
  }
}

bool FrameRing::fill(uint32_t wanted) {
  while (frames_posted_ < wanted) {
    if (!post_frame_receive()) return false;
  }
  while (uint8_t(own_end_ - own_taken_) > depth_ && own_end_ != own_posted_) {
    slab_->give_back(own_[--own_end_ % kSlots]);
  }
  return true;
}

void FrameRing::stop_requests() {
  if (requests_ != 0 && qp() != nullptr) device_.move_to(qp(), IBV_QPS_ERR);
}

bool FrameRing::take_credit(uint16_t posted) {
  const uint16_t now = posted - sent_;
  if (now < credits() || now > wire::kMaxDepth + wire::kMaxRts) return false;
  peer_posted_ = posted;
  return true;
}

bool FrameRing::send_frame(const wire::Writer& frame, uint8_t data_seen, uint8_t flags,
                           bool signalled) {
  VERBSHIM_ASSERT(credits() != 0 && has_free_frame());
  Frame from{next_slot(), slots_.lkey};
  if (frame.size() > kSlotBytes) {
    from = long_frames_[frames_sent_ % kSlots] = slab_->take();
    signalled = true;
  } else if (frame.begin() != from.data) {
    memcpy(from.data, frame.begin(), frame.size());
  }
  const wire::FrameHeader header{.posted = posted_, .data_seen = data_seen, .flags = flags};
  memcpy(from.data, &header, sizeof(header));
  ++frames_sent_;
  ++sent_;
  announced_ = posted_;
  send_sge_ = {reinterpret_cast<uintptr_t>(from.data), frame.size(), from.lkey};
  send_wr_.send_flags = frame.size() <= max_inline ? IBV_SEND_INLINE : 0;
  if (signalled || frames_sent_ % (kSlots / 2) == 0) {
    send_wr_.wr_id = make_wr_id(index, WorkKind::frame, frames_sent_);
    send_wr_.send_flags |= IBV_SEND_SIGNALED;
  }
  ibv_send_wr* bad = nullptr;
  return device_.ops.post_send(qp(), &send_wr_, &bad) == 0;
}

bool FrameRing::on_frames_done(uint16_t count) {
  frames_done_ = count;
  Frame& frame = long_frames_[uint16_t(count - 1) % kSlots];
  if (frame.data == nullptr) return false;
  slab_->give_back(std::exchange(frame, {}));
  return true;
}

bool FrameRing::post_request(ibv_send_wr wr, WorkKind kind) {
  wr.wr_id = make_wr_id(index, kind);
  if (keys && (wr.sg_list = keys->translate(std::span(wr.sg_list, wr.num_sge))) == nullptr)
    return false;
  ibv_send_wr* bad = nullptr;
  if (device_.ops.post_send(qp(), &wr, &bad) != 0) return false;
  ++requests_;
  if (kind != WorkKind::rdma) ++sent_;
  return true;
}

bool FrameRing::post_frame_receive() {
  ++frames_posted_;
  ++posted_;
  // On an SRQ a receive is only a credit, and the Transport posts each frame again.
  if (srq_ != nullptr) return true;
  VERBSHIM_ASSERT(own_posted_ != own_end_);
  const Frame& frame = own_[own_posted_++ % kSlots];
  recv_sge_.addr = reinterpret_cast<uintptr_t>(frame.data);
  recv_sge_.lkey = frame.lkey;
  ibv_recv_wr* bad = nullptr;
  return device_.ops.post_recv(qp(), &recv_wr_, &bad) == 0;
}

bool FrameRing::post_payload_receive(std::span<ibv_sge> sges) {
  // Soft-iWARP refuses an empty list. A peer that fills this byte spoils only a frame to itself.
  ibv_sge spare{reinterpret_cast<uintptr_t>(slots_.data + wire::kFrameBytes - 1), 1, slots_.lkey};
  ibv_recv_wr wr{recv_wr_.wr_id, nullptr, &spare, 1};
  if (!sges.empty()) {
    wr.sg_list = keys ? keys->translate(sges) : sges.data();
    wr.num_sge = static_cast<int>(sges.size());
  }
  ibv_recv_wr* bad = nullptr;
  if (wr.sg_list == nullptr || device_.ops.post_recv(qp(), &wr, &bad) != 0) return false;
  ++posted_;
  return true;
}

}  // namespace verbshim
