#include "tests/unit/rigs.h"

#include <fcntl.h>

#include <stdexcept>
#include <string>

namespace verbshim::test {
namespace {

ibv_wc receive_checked(const Node& from, const Node& to, uint64_t number) {
  next_success(from.cq.get());
  const ibv_wc wc = next_success(to.cq.get());
  if (wc.wr_id != number || !is_payload(to.bytes(number, wc.byte_len), number)) {
    throw std::logic_error("receive " + std::to_string(wc.wr_id) + " completed instead of " +
                           std::to_string(number) + ", or has the wrong payload");
  }
  return wc;
}

}  // namespace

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

ibv_wc SrqRig::receive() { return receive_checked(from, to, received++); }

void SrqRig::exchange(const Connection& connection, uint32_t length) {
  post();
  send(connection, length);
  receive();
}

Datagrams::Datagrams(int device_number) : node(device_number, 32) { activate_ud(qp.get()); }

ibv_wc_status Datagrams::send_to(const Datagrams& peer, ibv_ah_attr route) const {
  constexpr uint32_t kLength = 100;
  const Ah ah(check(ibv_create_ah(node.device.pd(), &route), "ibv_create_ah"));
  post_recv(peer.qp.get(), 0, peer.node.slot(0));
  fill_payload(node.bytes(0, kLength), qp->qp_num);
  post_send(qp.get(), {.sge = node.slot(0, kLength), .ah = ah.get(), .qpn = peer.qp->qp_num});
  const ibv_wc_status status = next_completion(node.cq.get()).status;
  if (status == IBV_WC_SUCCESS) {
    const ibv_wc arrival = next_success(peer.node.cq.get());
    check_payload(peer.node.bytes(0, arrival.byte_len).subspan(kGrhSize), qp->qp_num);
  }
  return status;
}

XrcRig::XrcRig() {
  ibv_context* context = to.device.context();
  ibv_xrcd_init_attr anonymous{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT};
  domain.reset(check(ibv_open_xrcd(context, &anonymous), "ibv_open_xrcd"));

  ibv_srq_init_attr_ex queue{};
  queue.attr = {.max_wr = 16, .max_sge = 1, .srq_limit = 0};
  queue.comp_mask =
      IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
  queue.srq_type = IBV_SRQT_XRC;
  queue.pd = to.device.pd();
  queue.xrcd = domain.get();
  queue.cq = to.cq.get();
  for (Srq& srq : srqs) srq.reset(check(ibv_create_srq_ex(context, &queue), "ibv_create_srq_ex"));

  ibv_qp_init_attr_ex receiving{};
  receiving.qp_type = IBV_QPT_XRC_RECV;
  receiving.comp_mask = IBV_QP_INIT_ATTR_XRCD;
  receiving.xrcd = domain.get();
  receiver.reset(check(ibv_create_qp_ex(context, &receiving), "ibv_create_qp_ex"));
  sender = make_qp(from.device.pd(), {.type = IBV_QPT_XRC_SEND, .send_cq = from.cq.get()});
  connect_pair(sender.get(), receiver.get());
}

void XrcRig::post(size_t target) {
  post_recv(srqs.at(target).get(), posted, to.slot(posted));
  ++posted;
}

void XrcRig::exchange(size_t target, uint32_t length) {
  post(target);
  fill_payload(from.bytes(exchanged, length), exchanged);
  ibv_sge sge = from.slot(exchanged, length);
  ibv_send_wr request{};
  request.sg_list = &sge;
  request.num_sge = 1;
  request.opcode = IBV_WR_SEND;
  request.send_flags = IBV_SEND_SIGNALED;
  check(ibv_get_srq_num(srqs.at(target).get(), &request.qp_type.xrc.remote_srqn), "srq_num");
  ibv_send_wr* bad = nullptr;
  check(ibv_post_send(sender.get(), &request, &bad), "ibv_post_send");
  receive_checked(from, to, exchanged++);
}

}  // namespace verbshim::test
