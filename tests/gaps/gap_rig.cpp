#include "tests/gaps/gap_rig.h"

#include <stdexcept>

namespace verbshim::test {
namespace {

size_t offset_of(uint64_t number) { return number % GapRig::kSlots * GapRig::kSlot; }

}  // namespace

GapRig::GapRig()
    : switchboard_(switchboard_if_iwarp()),
      device(switchboard_ ? Device(switchboard_->context()) : Device()),
      peer(switchboard_ ? Device(switchboard_->context()) : open_plain_device()),
      memory(device.pd(), size_t{kSlots} * kSlot),
      peer_memory(peer.pd(), size_t{kSlots} * kSlot) {}

GapRig::Connection& GapRig::connect(const QpSpec& near) {
  const QpSpec far{.send_cq = peer_cq.get(), .recv_depth = 512};
  Connection& made =
      connections_.emplace_back(Connection{make_qp(device.pd(), near), make_qp(peer.pd(), far)});
  if (switchboard_) {
    switchboard_->connect(made.near.get(), made.far.get());
  } else {
    connect_pair(made.near.get(), made.far.get());
  }
  return made;
}

ibv_sge GapRig::outgoing(uint64_t number, uint32_t length) {
  fill_payload(memory.bytes(offset_of(number), length), number);
  return memory.sge(offset_of(number), length);
}

void GapRig::post_far_receives(const Connection& connection, uint64_t first, uint64_t count) {
  for (uint64_t number = first; number < first + count; ++number) {
    post_recv(connection.far.get(), number, peer_memory.sge(offset_of(number), kSlot));
  }
}

void GapRig::expect_at_far_end(uint64_t number, uint32_t length) {
  const ibv_wc wc = next_success(peer_cq.get());
  if (wc.wr_id != number || wc.byte_len != length) {
    throw std::runtime_error("message " + std::to_string(number) + " did not come next and whole");
  }
  check_payload(peer_memory.bytes(offset_of(number), length), number);
}

void GapRig::send_to_near_end(const Connection& connection, uint64_t number) {
  const ibv_sge to = memory.sge(offset_of(number), kSlot);
  ibv_qp* near = connection.near.get();
  near->srq != nullptr ? post_recv(near->srq, number, to) : post_recv(near, number, to);
  fill_payload(peer_memory.bytes(offset_of(number), kSlot), number);
  post_send(connection.far.get(), {.sge = peer_memory.sge(offset_of(number), kSlot)});
  next_success(peer_cq.get());
}

void GapRig::expect_at_near_end(const ibv_wc& wc, const Connection& connection,
                                uint64_t number) const {
  Rig::check_completion(wc, number, connection.near->qp_num, kSlot);
  check_payload(memory.bytes(offset_of(number), kSlot), number);
}

}  // namespace verbshim::test
