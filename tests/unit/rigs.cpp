#include "tests/unit/rigs.h"

#include <stdexcept>
#include <string>

namespace verbshim::test {

Node::Node(int device_number, uint32_t slot_count, uint32_t slot_bytes)
    : slots(slot_count), slot_size(slot_bytes), device("sim" + std::to_string(device_number)) {}

Connection::Connection(Qp sending, Qp receiving, const LinkSpec& spec)
    : sender(std::move(sending)), member(std::move(receiving)) {
  if (sender->context->device->transport_type == IBV_TRANSPORT_IWARP) {
    link = std::make_unique<CmLink>(sender.get(), member.get());
  } else {
    connect_pair(sender.get(), member.get(), spec);
  }
}

SrqRig::SrqRig(uint32_t depth, uint32_t slot_size, uint32_t sges)
    : from(0, depth, slot_size), to(1, depth, slot_size), srq(to.device.make_srq(depth, sges)) {}

Qp SrqRig::make_member() const {
  return make_qp(to.device.pd(), {.send_cq = to.cq.get(), .srq = srq.get()});
}

Qp SrqRig::make_sender() const {
  return make_qp(from.device.pd(), {.send_cq = from.cq.get(), .send_depth = from.slots});
}

Connection& SrqRig::connect(const LinkSpec& spec) {
  return connections.emplace_back(make_sender(), make_member(), spec);
}

void SrqRig::post(int count) {
  for (; count > 0; --count, ++posted) post_recv(srq.get(), posted, to.slot(posted));
}

void SrqRig::send(const Connection& connection, uint32_t length) {
  fill_payload(from.bytes(sent, length), sent);
  post_send(connection.sender.get(), {.id = sent, .sge = from.slot(sent, length)});
  ++sent;
}

ibv_wc SrqRig::receive() {
  next_success(from.cq.get());
  const ibv_wc wc = next_success(to.cq.get());
  if (wc.wr_id != received) {
    throw std::logic_error("receive " + std::to_string(wc.wr_id) + " completed instead of " +
                           std::to_string(received));
  }
  if (!is_payload(to.bytes(received, wc.byte_len), received)) {
    throw std::logic_error("message " + std::to_string(received) + " has the wrong payload");
  }
  ++received;
  return wc;
}

void SrqRig::exchange(const Connection& connection, uint32_t length) {
  post();
  send(connection, length);
  receive();
}

}  // namespace verbshim::test
