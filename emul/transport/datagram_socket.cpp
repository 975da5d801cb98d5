#include "emul/transport/datagram_socket.h"

namespace verbshim {

DatagramSocket::DatagramSocket(const Device& device, ibv_pd* pd, ibv_cq* cq, uint8_t port_num)
    : port(port_num), device_(device), sends_(device, pd, size_t{kSends} * wire::kMaxDatagram) {
  chunks_.reserve(kMaxReceives / kReceivesInAChunk);
  ibv_qp_cap cap{kSends, kMaxReceives, 1, 1, 0};
  qp_ = device.create_hidden_qp(pd, cq, cq, cap, nullptr, IBV_QPT_UD);
  ibv_qp_attr attr{};
  attr.qp_state = IBV_QPS_INIT;
  attr.port_num = port;
  attr.qkey = wire::kDatagramQkey;
  check(
      device.modify(qp_.get(), attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
  check(device.move_to(qp_.get(), IBV_QPS_RTR));
  attr.qp_state = IBV_QPS_RTS;
  check(device.modify(qp_.get(), attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
}

void DatagramSocket::add_receives(PinnedBuffer chunk) {
  chunks_.push_back(std::move(chunk));
  for (uint32_t number = receives() - kReceivesInAChunk; number < receives(); ++number) {
    post_receive(number);
  }
}

void DatagramSocket::post_receive(uint16_t number) {
  ibv_sge sge{reinterpret_cast<uintptr_t>(buffer(number)), kReceiveBytes,
              chunks_[number / kReceivesInAChunk].lkey()};
  ibv_recv_wr wr{make_wr_id(0, WorkKind::datagram_receive, number), nullptr, &sge, 1};
  ibv_recv_wr* bad = nullptr;
  device_.ops.post_recv(qp_.get(), &wr, &bad);
}

void DatagramSocket::send(uint32_t bytes, ibv_ah* ah, uint32_t qp_num) {
  ibv_sge sge{reinterpret_cast<uintptr_t>(next_send()), bytes, sends_.lkey()};
  const auto count = static_cast<uint16_t>(sent_ + 1);
  ibv_send_wr wr{};
  wr.wr_id = make_wr_id(0, WorkKind::datagram_send, count);
  wr.sg_list = &sge;
  wr.num_sge = 1;
  wr.opcode = IBV_WR_SEND;
  wr.send_flags = count % (kSends / 8) == 0 ? IBV_SEND_SIGNALED : 0;
  wr.wr.ud = {ah, qp_num, wire::kDatagramQkey};
  ibv_send_wr* bad = nullptr;
  if (device_.ops.post_send(qp_.get(), &wr, &bad) == 0) sent_ = count;
}

}  // namespace verbshim
