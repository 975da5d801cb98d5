#include "emul/transport/frame_ring.h"

namespace verbshim {

FrameRing::Resources FrameRing::create(ibv_pd* pd, ibv_cq* cq, ibv_qp_cap extra) const {
  Resources made;
  made.frames.emplace(device_, pd, size_t{2} * depth * wire::kFrameBytes);
  extra.max_send_wr += depth;
  extra.max_recv_wr += depth;
  made.qp = device_.create_hidden_qp(pd, cq, cq, extra);
  return made;
}

bool FrameRing::start(Resources made) {
  resources_ = std::move(made);
  const auto cursor = [&](size_t first) {
    std::byte* start = resources_.frames->data() + first * wire::kFrameBytes;
    return Cursor{start, start, start + (depth - size_t{1}) * wire::kFrameBytes};
  };
  sending_ = cursor(0);
  posting_ = taking_ = cursor(depth);
  send_sge_ =
      recv_sge_ = {.addr = 0, .length = wire::kFrameBytes, .lkey = resources_.frames->lkey()};
  send_wr_.wr_id = wr_id(index, Work::frame);
  send_wr_.sg_list = &send_sge_;
  send_wr_.num_sge = 1;
  send_wr_.opcode = IBV_WR_SEND;
  recv_wr_ = {wr_id(index, Work::receive), nullptr, &recv_sge_, 1};
  announced_ = depth;
  while (frames_posted_ < depth) {
    if (!post_frame_receive()) return false;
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

bool FrameRing::send_frame(uint32_t bytes, uint8_t data_seen, uint8_t flags, bool signalled) {
  VERBSHIM_ASSERT(credits() != 0 && has_free_frame());
  std::byte* start = sending_.advance();
  const wire::FrameHeader header{.posted = posted_, .data_seen = data_seen, .flags = flags};
  memcpy(start, &header, sizeof(header));
  ++frames_sent_;
  ++sent_;
  announced_ = posted_;
  send_sge_.addr = reinterpret_cast<uintptr_t>(start);
  send_sge_.length = bytes;
  send_wr_.send_flags = 0;
  if (signalled || (frames_sent_ & (depth / 2 - 1)) == 0) [[unlikely]] {
    send_wr_.wr_id = wr_id(index, Work::frame, frames_sent_);
    send_wr_.send_flags = IBV_SEND_SIGNALED;
  }
  ibv_send_wr* bad = nullptr;
  return device_.ops.post_send(qp(), &send_wr_, &bad) == 0;
}

bool FrameRing::post_request(ibv_send_wr wr, Work work) {
  wr.wr_id = wr_id(index, work);
  ibv_send_wr* bad = nullptr;
  if (device_.ops.post_send(qp(), &wr, &bad) != 0) return false;
  ++requests_;
  if (work == Work::payload) ++sent_;
  return true;
}

bool FrameRing::post_frame_receive() {
  recv_sge_.addr = reinterpret_cast<uintptr_t>(posting_.advance());
  ++frames_posted_;
  ++posted_;
  ibv_recv_wr* bad = nullptr;
  return device_.ops.post_recv(qp(), &recv_wr_, &bad) == 0;
}

bool FrameRing::post_payload_receive(std::span<ibv_sge> sges) {
  // Soft-iWARP refuses an empty list. A peer that fills this byte spoils only its own frame.
  ibv_sge spare{reinterpret_cast<uintptr_t>(taking_.first), 1, recv_sge_.lkey};
  if (sges.empty()) sges = {&spare, 1};
  ibv_recv_wr wr{recv_wr_.wr_id, nullptr, sges.data(), static_cast<int>(sges.size())};
  ibv_recv_wr* bad = nullptr;
  if (device_.ops.post_recv(qp(), &wr, &bad) != 0) return false;
  ++posted_;
  return true;
}

}  // namespace verbshim
