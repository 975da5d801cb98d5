#include "emul/pool/connection.h"

#include <algorithm>

namespace verbshim {
namespace {

// RC ack time-outs, as powers of two of 4.096 us. A shared connection that breaks loses nothing, so
// it retries soon; on a direct one a break fails the RDMA under way.
constexpr uint8_t kSharedTimeout = 14;
constexpr uint8_t kDirectTimeout = 16;

}  // namespace

uint32_t Connection::completions() const {
  return 2 * depth + (!direct ? 0 : active ? kMostOperations : wire::kMostOffers);
}

bool Connection::is_outdated() const {
  if (target == nullptr) return false;
  const Admission admission = target->admit(hello.via, hello.source);
  return admission.verdict != wire::Verdict::ok ||
         (access & ~wire::Answer::kWrongQkey & ~admission.access_for(hello)) != 0;
}

void Connection::create_qp(ibv_pd* pd, ibv_cq* cq, uint32_t max_sge) {
  const bool lands = direct && !active;
  const bool operates = direct && active;
  frames_.emplace(device_, pd, size_t{2} * depth * wire::kFrameBytes);
  const auto cursor = [&](size_t first) {
    std::byte* start = frames_->data() + first * wire::kFrameBytes;
    return Cursor{start, start, start + (depth - size_t{1}) * wire::kFrameBytes};
  };
  sending_ = cursor(0);
  posting_ = taking_ = cursor(depth);
  max_recv_sge_ = lands ? max_sge : 1;
  ibv_qp_cap cap{.max_send_wr = depth + (operates ? kMostOperations : 0),
                 .max_recv_wr = depth + (lands ? wire::kMostOffers : 0),
                 .max_send_sge = operates ? max_sge : 1,
                 .max_recv_sge = max_recv_sge_,
                 .max_inline_data = 0};
  qp_ = device_.create_hidden_qp(pd, cq, cq, cap);

  send_sge_.lkey = frames_->lkey();
  send_wr_.wr_id = wr_id(index, Work::frame);
  send_wr_.sg_list = &send_sge_;
  send_wr_.num_sge = 1;
  send_wr_.opcode = IBV_WR_SEND;
  recv_sge_ = {.addr = 0, .length = wire::kFrameBytes, .lkey = frames_->lkey()};
  recv_wr_ = {
      .wr_id = wr_id(index, Work::receive), .next = nullptr, .sg_list = &recv_sge_, .num_sge = 1};
}

void Connection::move_to(ibv_qp_state next, uint8_t reads_out, uint8_t reads_in) {
  ibv_qp_attr attr{};
  const int mask = id.attributes_for(next, attr);
  // The kernel always offers remote write.
  attr.qp_access_flags = active ? 0 : access & ~wire::Answer::kWrongQkey;
  attr.max_rd_atomic = reads_out;
  attr.max_dest_rd_atomic = reads_in;
  attr.timeout = direct ? kDirectTimeout : kSharedTimeout;
  check(device_.modify(qp(), attr, mask));
}

void Connection::start_receiving() {
  move_to(IBV_QPS_INIT, 0, 0);
  if (!replenish()) fail(EIO);
  announced_ = posted_;
}

void Connection::start_sending(uint8_t peer_depth, uint8_t reads_out, uint8_t reads_in) {
  peer_posted_ = peer_depth;
  // There the kernel moves the queue pair as it connects.
  if (device_.is_iwarp()) return;
  move_to(IBV_QPS_RTR, reads_out, reads_in);
  move_to(IBV_QPS_RTS, reads_out, reads_in);
}

bool Connection::send_frame(uint32_t bytes) {
  std::byte* start = sending_.advance();
  const wire::FrameHeader header{.posted = posted_, .data_seen = data_seen, .flags = flags};
  memcpy(start, &header, sizeof(header));
  ++frames_sent_;
  ++sent_;
  send_sge_.addr = reinterpret_cast<uintptr_t>(start);
  send_sge_.length = bytes;
  send_wr_.send_flags = 0;
  if ((frames_sent_ & (depth / 2 - 1)) == 0 || flags != 0 || must_confirm) [[unlikely]] {
    send_wr_.wr_id = wr_id(index, Work::frame, frames_sent_);
    send_wr_.send_flags = IBV_SEND_SIGNALED;
    flags &= ~wire::FrameHeader::kPing;
    flags_sent = flags;
    if (std::exchange(must_confirm, false)) unconfirmed_ = frames_sent_;
  }
  announced_ = posted_;
  data_unanswered = 0;
  // A full frame may have left acks behind.
  must_send = !owing.empty();
  ibv_send_wr* bad = nullptr;
  return device_.ops.post_send(qp(), &send_wr_, &bad) == 0;
}

bool Connection::post(ibv_send_wr& wr, Work work) {
  wr.wr_id = wr_id(index, work);
  wr.send_flags = IBV_SEND_SIGNALED;
  ibv_send_wr* bad = nullptr;
  if (device_.ops.post_send(qp(), &wr, &bad) != 0) return false;
  ++operations;
  if (work == Work::payload) ++sent_;
  return true;
}

bool Connection::take_credit(uint16_t posted) {
  const uint16_t now = posted - sent_;
  if (now < credits() || now > wire::kMostDepth + wire::kMostOffers) return false;
  peer_posted_ = posted;
  return true;
}

bool Connection::post_frame_receive() {
  recv_sge_.addr = reinterpret_cast<uintptr_t>(posting_.advance());
  ++frames_posted_;
  ++posted_;
  ibv_recv_wr* bad = nullptr;
  return device_.ops.post_recv(qp(), &recv_wr_, &bad) == 0;
}

bool Connection::replenish() {
  // While offers come, the next one takes a receive, and each further receive in front of its
  // landing costs the sender a frame. In a stream one is worth it: it carries offers ahead of the
  // payloads.
  const uint16_t wanted = !taking_offers ? depth : landings.size() > 1 ? 2 : 1;
  // A frame receive must follow the last landing, or the peer could be left with no credit.
  bool ends_in_landing = !landings.empty() && uint16_t(landings.back().position + 1) == posted_;
  while (frames_posted_ < wanted || ends_in_landing) {
    if (!post_frame_receive()) return false;
    ends_in_landing = false;
  }
  return true;
}

bool Connection::post_landing(Loan& target_sges, uint16_t& landing_position) {
  ibv_recv_wr wr{.wr_id = recv_wr_.wr_id,
                 .next = nullptr,
                 .sg_list = target_sges.sges.data(),
                 .num_sge = static_cast<int>(target_sges.receive.sge_count)};
  // Soft-iWARP refuses an empty list. A peer that fills this byte spoils only its own frame.
  ibv_sge spare{reinterpret_cast<uintptr_t>(taking_.first), 1, frames_->lkey()};
  if (wr.num_sge == 0) {
    wr.sg_list = &spare;
    wr.num_sge = 1;
  }
  ibv_recv_wr* bad = nullptr;
  if (device_.ops.post_recv(qp(), &wr, &bad) != 0) return false;
  landing_position = posted_++;
  return true;
}

}  // namespace verbshim
