#include "emul/device/loopback.h"

namespace verbshim {
namespace {

constexpr int kLoopbackTimeoutMs = 5000;

// A routable address is the likeliest to loop back.
int preference(const ibv_gid_entry& entry) {
  const Ip ip = Ip::of(entry.gid);
  if (entry.gid_type != IBV_GID_TYPE_ROCE_V2) return 1;
  if (ip.is_v4()) return 3;
  return ip.is_link_local() ? 0 : 2;
}

Owned<ibv_qp> create_qp(const Device& device, ibv_pd* pd, ibv_cq* sends, ibv_cq* receives) {
  ibv_qp_cap cap{.max_send_wr = Loopback::kDepth,
                 .max_recv_wr = Loopback::kDepth,
                 .max_send_sge = 1,
                 .max_recv_sge = 1,
                 .max_inline_data = 0};
  return device.create_hidden_qp(pd, sends, receives, cap);
}

}  // namespace

int post_empty_receive(const Device& device, ibv_qp* qp, uint64_t wr_id) {
  ibv_sge nothing{};
  ibv_recv_wr receive{.wr_id = wr_id, .next = nullptr, .sg_list = &nothing, .num_sge = 0};
  ibv_recv_wr* bad = nullptr;
  if (device.ops.post_recv(qp, &receive, &bad) == 0) return 0;
  receive.num_sge = 1;  // Soft-iWARP takes no receive without an SGE.
  return device.ops.post_recv(qp, &receive, &bad);
}

int post_empty_send(const Device& device, ibv_qp* qp) {
  ibv_send_wr message{};
  message.opcode = IBV_WR_SEND;
  message.send_flags = IBV_SEND_SIGNALED | IBV_SEND_SOLICITED;
  ibv_send_wr* bad = nullptr;
  return device.ops.post_send(qp, &message, &bad);
}

Owned<ibv_qp> flush_a_receive(const Device& device, ibv_pd* pd, ibv_cq* cq, uint64_t wr_id) {
  ibv_qp_cap cap{1, 1, 1, 1, 0};
  Owned<ibv_qp> qp = device.create_hidden_qp(pd, cq, cq, cap);
  check(device.move_to_init(qp.get(), 1));
  check(post_empty_receive(device, qp.get(), wr_id));
  check(device.move_to(qp.get(), IBV_QPS_ERR));
  return qp;
}

Loopback::Loopback(const Device& device, ibv_pd* pd, ibv_cq* send_cq, ibv_cq* recv_cq,
                   uint8_t ack_timeout)
    : device_(device), receiver_(create_qp(device, pd, send_cq, recv_cq)) {
  if (device.is_iwarp()) {
    sender_ = create_qp(device, pd, send_cq, send_cq);
    connect_through_cm();
  } else {
    connect_to_itself(ack_timeout);
  }
}

void Loopback::connect_to_itself(uint8_t ack_timeout) {
  const std::vector<ibv_gid_entry> gids = gid_table(device_);
  const auto rank = [this](const ibv_gid_entry& entry) {
    ibv_port_attr port{};
    ibv_query_port(device_.context(), entry.port_num, &port);
    return std::pair(port.state == IBV_PORT_ACTIVE, preference(entry));
  };
  const auto own = std::ranges::max_element(gids, {}, rank);
  if (own == gids.end()) fail(EADDRNOTAVAIL);
  const auto port_num = static_cast<uint8_t>(own->port_num);
  ibv_port_attr port{};
  check(ibv_query_port(device_.context(), port_num, &port));
  check(device_.move_to_init(receiver_.get(), port_num));

  ibv_qp_attr attr{};
  attr.qp_state = IBV_QPS_RTR;
  attr.path_mtu = port.active_mtu;
  attr.dest_qp_num = receiver_->qp_num;
  attr.min_rnr_timer = 1;
  attr.ah_attr.is_global = 1;
  attr.ah_attr.dlid = port.lid;
  attr.ah_attr.port_num = port_num;
  attr.ah_attr.grh.dgid = own->gid;
  attr.ah_attr.grh.sgid_index = static_cast<uint8_t>(own->gid_index);
  attr.ah_attr.grh.hop_limit = 1;
  check(device_.modify(receiver_.get(), attr,
                       IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                           IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
  attr.qp_state = IBV_QPS_RTS;
  attr.timeout = ack_timeout;
  attr.retry_cnt = 7;
  attr.rnr_retry = 7;
  check(device_.modify(receiver_.get(), attr,
                       IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                           IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

void Loopback::connect_through_cm() {
  const std::vector<Route> routes = iwarp_loopback_routes(device_, 1);
  if (routes.empty()) fail(EADDRNOTAVAIL);
  for (ibv_qp* qp : {sender_.get(), receiver_.get()}) check(device_.move_to_init(qp, 1));

  CmChannel& channel = channel_.emplace();
  CmId listener(channel, device_);
  check(listener.listen(routes.front().local.socket_address(0, 0)));
  active_ = CmId(channel, device_);
  active_.resolve_address(routes.front(), listener.local_port());

  // The port is open to the network for a moment, so the request proves where it comes from.
  const auto token = reinterpret_cast<uintptr_t>(this);
  const auto proof = std::as_bytes(std::span(&token, 1));
  for (int established = 0; established < 2;) {
    const std::optional<CmEvent> event = channel.next(kLoopbackTimeoutMs);
    if (!event) fail(ETIMEDOUT);
    if (event->type == RDMA_CM_EVENT_ADDR_RESOLVED) {
      active_.resolve_route();
    } else if (event->type == RDMA_CM_EVENT_ROUTE_RESOLVED) {
      active_.connect({sender_->qp_num, 1, 1, proof});
    } else if (event->type == RDMA_CM_EVENT_CONNECT_REQUEST) {
      CmId request(event->id);
      if (passive_ ||
          !std::ranges::equal(proof, event->data().first(std::min(proof.size(), event->length)))) {
        continue;
      }
      passive_ = std::move(request);
      passive_.accept({receiver_->qp_num, 1, 1, {}});
    } else if (event->type == RDMA_CM_EVENT_ESTABLISHED) {
      ++established;
    } else {
      fail(ECONNREFUSED);
    }
  }
}

}  // namespace verbshim
