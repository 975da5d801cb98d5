#include "tests/unit/cm_peer.h"

#include <string>

#include "tests/sim/sim.h"

namespace verbshim::test {
namespace {

sockaddr_in socket_address(int device, uint16_t port) {
  return {AF_INET, htons(port), sim::address(device), {}};
}

rdma_conn_param offer(const ibv_qp* qp, std::span<const uint8_t> data) {
  rdma_conn_param param{};
  param.private_data = data.data();
  param.private_data_len = data.size();
  param.responder_resources = param.initiator_depth = 1;
  param.retry_count = param.rnr_retry_count = 7;
  param.qp_num = qp->qp_num;
  return param;
}

}  // namespace

int device_index(const ibv_context* context) {
  return std::stoi(context->device->name + std::string_view("sim").size());
}

CmPeer::CmPeer(int device, rdma_port_space space)
    : device_(device),
      space_(space),
      channel_(check(rdma_create_event_channel(), "rdma_create_event_channel")) {}

CmPeer::Id CmPeer::bound_id(uint16_t port) {
  rdma_cm_id* made = nullptr;
  check(rdma_create_id(channel_.get(), &made, nullptr, space_), "rdma_create_id");
  Id id(made);
  sockaddr_in own = socket_address(device_, port);
  check(rdma_bind_addr(made, reinterpret_cast<sockaddr*>(&own)), "rdma_bind_addr");
  return id;
}

uint16_t CmPeer::listen(uint16_t port) {
  listener_ = bound_id(port);
  check(rdma_listen(listener_.get(), 1), "rdma_listen");
  return ntohs(rdma_get_src_port(listener_.get()));
}

void CmPeer::move_to(ibv_qp* qp, ibv_qp_state state) {
  ibv_qp_attr attr{};
  attr.qp_state = state;
  int mask = 0;
  check(rdma_init_qp_attr(id_.get(), &attr, &mask), "rdma_init_qp_attr");
  check(ibv_modify_qp(qp, &attr, mask), "ibv_modify_qp");
}

void CmPeer::request(ibv_qp* qp, int device, uint16_t port, std::span<const uint8_t> data) {
  id_ = bound_id(0);
  sockaddr_in peer = socket_address(device, port);
  check(rdma_resolve_addr(id_.get(), nullptr, reinterpret_cast<sockaddr*>(&peer), kPatienceMs),
        "rdma_resolve_addr");
  next_event();
  check(rdma_resolve_route(id_.get(), kPatienceMs), "rdma_resolve_route");
  next_event();
  move_to(qp, IBV_QPS_INIT);
  rdma_conn_param param = offer(qp, data);
  check(rdma_connect(id_.get(), &param), "rdma_connect");
}

void CmPeer::accept(ibv_qp* qp, std::span<const uint8_t> data) {
  for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) move_to(qp, state);
  rdma_conn_param param = offer(qp, data);
  check(rdma_accept(id_.get(), &param), "rdma_accept");
}

void CmPeer::reject(std::span<const uint8_t> data) {
  check(rdma_reject(id_.get(), data.data(), data.size()), "rdma_reject");
}

void CmPeer::establish(ibv_qp* qp) {
  move_to(qp, IBV_QPS_RTR);
  move_to(qp, IBV_QPS_RTS);
  check(rdma_establish(id_.get()), "rdma_establish");
}

CmEvent CmPeer::next_event() {
  if (!is_readable(channel_->fd, kPatienceMs)) throw_error(ETIMEDOUT, "waiting for a CM event");
  rdma_cm_event* raw = nullptr;
  check(rdma_get_cm_event(channel_.get(), &raw), "rdma_get_cm_event");
  const Handle<rdma_cm_event, rdma_ack_cm_event> event(raw);
  if (raw->event == RDMA_CM_EVENT_CONNECT_REQUEST) id_.reset(raw->id);
  const auto* data = static_cast<const uint8_t*>(raw->param.conn.private_data);
  return {raw->event, raw->status, {data, data + raw->param.conn.private_data_len}};
}

CmLink::CmLink(ibv_qp* active, ibv_qp* passive)
    : client(device_index(active->context), RDMA_PS_TCP),
      server(device_index(passive->context), RDMA_PS_TCP) {
  client.request(active, device_index(passive->context), server.listen());
  if (server.next_event().type != RDMA_CM_EVENT_CONNECT_REQUEST) throw_error(EPROTO, "listening");
  server.accept(passive);
  const rdma_cm_event_type answer = client.next_event().type;
  if (answer == RDMA_CM_EVENT_CONNECT_RESPONSE) {
    client.establish(active);
  } else if (answer != RDMA_CM_EVENT_ESTABLISHED) {
    throw_error(ECONNREFUSED, "connecting");
  }
}

}  // namespace verbshim::test
