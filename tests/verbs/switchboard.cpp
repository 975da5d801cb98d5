#include "tests/verbs/switchboard.h"

#include <arpa/inet.h>

#include <cstdlib>

namespace verbshim::test {
namespace {

Qp create_qp(rdma_cm_id* id, const Switchboard::End& end) {
  ibv_qp_init_attr init = init_attr(end.spec);
  check(rdma_create_qp(id, end.pd, &init), "rdma_create_qp");
  return Qp(id->qp);
}

void make_ready(rdma_cm_id* id, ibv_qp* qp) {
  for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
    ibv_qp_attr attr{};
    attr.qp_state = state;
    int mask = 0;
    check(rdma_init_qp_attr(id, &attr, &mask), "rdma_init_qp_attr");
    check(ibv_modify_qp(qp, &attr, mask), "ibv_modify_qp");
    // There the kernel takes it further as it connects.
    if (is_iwarp(id->verbs)) return;
  }
}

}  // namespace

Switchboard::Switchboard() {
  const char* text = std::getenv("TEST_ADDRESS");
  address_.sin_family = AF_INET;
  if (text == nullptr || inet_pton(AF_INET, text, &address_.sin_addr) != 1) {
    throw_error(EINVAL, "TEST_ADDRESS");
  }
  check(rdma_bind_addr(listener_.get(), address()), "rdma_bind_addr");
  check(rdma_listen(listener_.get(), 4), "rdma_listen");
  address_.sin_port = rdma_get_src_port(listener_.get());
}

Switchboard::CmId Switchboard::make_id() {
  rdma_cm_id* id = nullptr;
  check(rdma_create_id(events_.get(), &id, nullptr, RDMA_PS_TCP), "rdma_create_id");
  return CmId(id);
}

rdma_cm_id* Switchboard::await(rdma_cm_event_type expected) {
  if (!is_readable(events_->fd, kPatienceMs)) throw_error(ETIMEDOUT, rdma_event_str(expected));
  rdma_cm_event* event = nullptr;
  check(rdma_get_cm_event(events_.get(), &event), "rdma_get_cm_event");
  const rdma_cm_event seen = *event;
  rdma_ack_cm_event(event);
  // On iWARP this follows the end of any earlier connection's queue pair.
  if (seen.event == RDMA_CM_EVENT_DISCONNECTED) return await(expected);
  if (seen.event != expected) throw_error(EPROTO, rdma_event_str(seen.event));
  return seen.id;
}

rdma_cm_id* Switchboard::resolve() {
  rdma_cm_id* id = ids_.emplace_back(make_id()).get();
  check(rdma_resolve_addr(id, nullptr, address(), kPatienceMs), "rdma_resolve_addr");
  await(RDMA_CM_EVENT_ADDR_RESOLVED);
  check(rdma_resolve_route(id, kPatienceMs), "rdma_resolve_route");
  await(RDMA_CM_EVENT_ROUTE_RESOLVED);
  return id;
}

std::pair<Qp, Qp> Switchboard::connect(const End& caller, const End& called,
                                       rdma_conn_param parameters) {
  std::pair<Qp, Qp> ends;
  rdma_cm_id* active = resolve();
  ends.first = create_qp(active, caller);
  check(rdma_connect(active, &parameters), "rdma_connect");
  rdma_cm_id* passive = ids_.emplace_back(await(RDMA_CM_EVENT_CONNECT_REQUEST)).get();
  ends.second = create_qp(passive, called);
  check(rdma_accept(passive, &parameters), "rdma_accept");
  await(RDMA_CM_EVENT_ESTABLISHED);
  await(RDMA_CM_EVENT_ESTABLISHED);
  return ends;
}

void Switchboard::connect(ibv_qp* caller, ibv_qp* called) {
  rdma_conn_param parameters{};
  rdma_cm_id* active = resolve();
  parameters.qp_num = caller->qp_num;
  if (is_iwarp(context())) {
    parameters.initiator_depth = parameters.responder_resources = 1;
    make_ready(active, caller);
  }
  check(rdma_connect(active, &parameters), "rdma_connect");
  rdma_cm_id* passive = ids_.emplace_back(await(RDMA_CM_EVENT_CONNECT_REQUEST)).get();
  make_ready(passive, called);
  parameters.qp_num = called->qp_num;
  check(rdma_accept(passive, &parameters), "rdma_accept");
  if (is_iwarp(context())) {
    await(RDMA_CM_EVENT_ESTABLISHED);
  } else {
    await(RDMA_CM_EVENT_CONNECT_RESPONSE);
    make_ready(active, caller);
    check(rdma_establish(active), "rdma_establish");
  }
  await(RDMA_CM_EVENT_ESTABLISHED);
}

std::unique_ptr<Switchboard> switchboard_if_iwarp() {
  const Context context = open_context(default_device_name());
  return is_iwarp(context.get()) ? std::make_unique<Switchboard>() : nullptr;
}

}  // namespace verbshim::test
