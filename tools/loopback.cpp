#include "tools/loopback.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <rdma/rdma_cma.h>

#include <array>
#include <cstring>
#include <stdexcept>

namespace verbshim::tools {
namespace {

uint8_t first_active_port(ibv_context* context) {
  ibv_device_attr device{};
  must(ibv_query_device(context, &device), "ibv_query_device");
  for (int number = 1; number <= device.phys_port_cnt; ++number) {
    ibv_port_attr port{};
    must(ibv_query_port(context, number, &port), "ibv_query_port");
    if (port.state == IBV_PORT_ACTIVE) return number;
  }
  throw std::runtime_error("no port is active; bring a link up");
}

// RoCE v2 before v1, and a routable address before a link-local one.
int best_gid(ibv_context* context, uint8_t port, int table_length) {
  int best = 0;
  int best_merit = 0;
  for (int index = 0; index < table_length; ++index) {
    ibv_gid_entry entry{};
    if (ibv_query_gid_ex(context, port, index, &entry, 0) != 0) continue;
    if (entry.gid_type != IBV_GID_TYPE_ROCE_V2) continue;
    in6_addr address{};
    memcpy(&address, entry.gid.raw, sizeof address);
    const int merit = IN6_IS_ADDR_V4MAPPED(&address) ? 3 : IN6_IS_ADDR_LINKLOCAL(&address) ? 1 : 2;
    if (merit > best_merit) {
      best = index;
      best_merit = merit;
    }
  }
  return best;
}

Owned<ibv_qp> attach_qp(rdma_cm_id* id, const Workbench& bench, ibv_srq* srq) {
  ibv_qp_init_attr_ex attributes = bench.describe_qp(IBV_QPT_RC, srq);
  must(rdma_create_qp_ex(id, &attributes), "rdma_create_qp");
  return {id->qp, [id](ibv_qp*) { rdma_destroy_qp(id); }};
}

}  // namespace

Owned<ibv_context> open_device(const std::string& name) {
  const auto list = own(ibv_get_device_list(nullptr), ibv_free_device_list, "ibv_get_device_list");
  for (ibv_device** device = list.get(); *device != nullptr; ++device) {
    if (name == ibv_get_device_name(*device)) {
      return own(ibv_open_device(*device), ibv_close_device, "ibv_open_device");
    }
  }
  fail("ibv_open_device", ENODEV);
}

Workbench::Workbench(Owned<ibv_context> opened, const OptionalVerbs& wanted)
    : verbs(wanted),
      context(std::move(opened)),
      pd(own(ibv_alloc_pd(context.get()), ibv_dealloc_pd, "ibv_alloc_pd")) {
  for (Owned<ibv_cq>* cq : {&send_cq, &receive_cq}) {
    ibv_cq_init_attr_ex attributes{};
    attributes.cqe = 4 * kDepth;
    attributes.wc_flags = IBV_WC_STANDARD_FLAGS;
    *cq = verbs.cq_ex ? own(ibv_cq_ex_to_cq(ibv_create_cq_ex(context.get(), &attributes)),
                            ibv_destroy_cq, "ibv_create_cq_ex")
                      : own(ibv_create_cq(context.get(), 4 * kDepth, nullptr, nullptr, 0),
                            ibv_destroy_cq, "ibv_create_cq");
  }
}

ibv_qp_init_attr_ex Workbench::describe_qp(ibv_qp_type type, ibv_srq* srq) const {
  const bool receives = srq == nullptr && type != IBV_QPT_XRC_SEND;
  ibv_qp_init_attr_ex attributes{};
  attributes.send_cq = send_cq.get();
  attributes.recv_cq = type == IBV_QPT_XRC_SEND ? nullptr : receive_cq.get();
  attributes.srq = srq;
  attributes.cap = {kDepth, receives ? kDepth : 0, 1, receives ? 1U : 0, verbs.inline_bytes};
  attributes.qp_type = type;
  attributes.sq_sig_all = 1;
  attributes.comp_mask = IBV_QP_INIT_ATTR_PD;
  attributes.pd = pd.get();
  if (verbs.qp_ex) {
    attributes.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    attributes.send_ops_flags = IBV_QP_EX_WITH_SEND;
  }
  return attributes;
}

Owned<ibv_qp> Workbench::make_qp(ibv_qp_type type, ibv_srq* srq) const {
  ibv_qp_init_attr_ex attributes = describe_qp(type, srq);
  return own(ibv_create_qp_ex(context.get(), &attributes), ibv_destroy_qp, "ibv_create_qp");
}

Owned<ibv_srq> Workbench::make_srq() const {
  ibv_srq_init_attr attributes{.srq_context = nullptr, .attr = {kDepth, 1, 0}};
  return own(ibv_create_srq(pd.get(), &attributes), ibv_destroy_srq, "ibv_create_srq");
}

Owned<ibv_xrcd> Workbench::make_xrcd() const {
  ibv_xrcd_init_attr attributes{
      .comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, .fd = -1, .oflags = O_CREAT};
  return own(ibv_open_xrcd(context.get(), &attributes), ibv_close_xrcd, "ibv_open_xrcd");
}

Owned<ibv_srq> Workbench::make_xrc_srq(ibv_xrcd* xrcd) const {
  ibv_srq_init_attr_ex attributes{};
  attributes.attr = {kDepth, 1, 0};
  attributes.comp_mask =
      IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
  attributes.srq_type = IBV_SRQT_XRC;
  attributes.pd = pd.get();
  attributes.xrcd = xrcd;
  attributes.cq = receive_cq.get();
  return own(ibv_create_srq_ex(context.get(), &attributes), ibv_destroy_srq, "ibv_create_srq_ex");
}

Route find_route(ibv_context* context, int port, int gid_index) {
  Route route{};
  ibv_ah_attr& address = route.address;
  address.port_num = port != 0 ? port : first_active_port(context);
  const std::string port_name = "port " + std::to_string(address.port_num);
  ibv_port_attr attributes{};
  must(ibv_query_port(context, address.port_num, &attributes), port_name.c_str());
  if (attributes.state != IBV_PORT_ACTIVE) throw std::runtime_error(port_name + " is not active");
  if (gid_index < 0) gid_index = best_gid(context, address.port_num, attributes.gid_tbl_len);
  const std::string gid_name = port_name + ", GID " + std::to_string(gid_index);
  ibv_gid_entry entry{};
  must(ibv_query_gid_ex(context, address.port_num, gid_index, &entry, 0), gid_name.c_str());
  address.dlid = attributes.lid;
  address.is_global = 1;
  address.grh.dgid = entry.gid;
  address.grh.sgid_index = gid_index;
  address.grh.hop_limit = 64;
  route.mtu = attributes.active_mtu;
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(AF_INET6, entry.gid.raw, text.data(), text.size());
  const bool is_mac = context->device->transport_type == IBV_TRANSPORT_IWARP;
  route.description = is_mac ? gid_name : gid_name + " (" + text.data() + ")";
  return route;
}

void activate(ibv_qp* qp, const Route& route, uint32_t peer) {
  ibv_qp_attr attributes{};
  attributes.port_num = route.address.port_num;
  attributes.qkey = kQkey;
  attributes.ah_attr = route.address;
  attributes.path_mtu = route.mtu;
  attributes.dest_qp_num = peer;
  attributes.min_rnr_timer = 12;
  attributes.timeout = 17;
  attributes.retry_cnt = attributes.rnr_retry = 7;
  const auto step = [&](ibv_qp_state state, int mask, const char* what) {
    attributes.qp_state = state;
    must(ibv_modify_qp(qp, &attributes, IBV_QP_STATE | mask), what);
  };
  const bool connected = qp->qp_type != IBV_QPT_UD;
  const int responder =
      qp->qp_type == IBV_QPT_XRC_SEND ? 0 : IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  const int path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | responder;
  const int retries =
      IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
  step(IBV_QPS_INIT,
       IBV_QP_PKEY_INDEX | IBV_QP_PORT | (connected ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY),
       "ibv_modify_qp to INIT");
  step(IBV_QPS_RTR, connected ? path : 0, "ibv_modify_qp to RTR");
  if (qp->qp_type == IBV_QPT_XRC_RECV) return;
  step(IBV_QPS_RTS, IBV_QP_SQ_PSN | (connected ? retries : 0), "ibv_modify_qp to RTS");
}

ConnectionManager::ConnectionManager(const std::string& device)
    : channel_(own(rdma_create_event_channel(), rdma_destroy_event_channel,
                   "rdma_create_event_channel")) {
  ifaddrs* first = nullptr;
  must(getifaddrs(&first), "getifaddrs");
  const Owned<ifaddrs> interfaces(first, freeifaddrs);
  for (const ifaddrs* interface = first; interface != nullptr; interface = interface->ifa_next) {
    sockaddr* address = interface->ifa_addr;
    if (address == nullptr || (address->sa_family != AF_INET && address->sa_family != AF_INET6)) {
      continue;
    }
    listener_ = make_id();
    if (rdma_bind_addr(listener_.get(), address) == 0 && listener_->verbs != nullptr &&
        device == ibv_get_device_name(listener_->verbs->device)) {
      must(rdma_listen(listener_.get(), 1), "rdma_listen");
      return;
    }
  }
  throw std::runtime_error("the device's network interface has no IP address");
}

Owned<ibv_context> ConnectionManager::context() const {
  return {listener_->verbs, [](ibv_context*) {}};
}

Link ConnectionManager::connect(const Workbench& bench, ibv_srq* srq) {
  constexpr int kResolveMs = 5000;
  rdma_cm_id* client = ends_.emplace_back(make_id()).get();
  must(rdma_resolve_addr(client, nullptr, rdma_get_local_addr(listener_.get()), kResolveMs),
       "rdma_resolve_addr");
  await(RDMA_CM_EVENT_ADDR_RESOLVED);
  must(rdma_resolve_route(client, kResolveMs), "rdma_resolve_route");
  await(RDMA_CM_EVENT_ROUTE_RESOLVED);
  Link link;
  link.sender = attach_qp(client, bench, nullptr);
  rdma_conn_param parameters{};
  must(rdma_connect(client, &parameters), "rdma_connect");
  rdma_cm_id* server =
      ends_.emplace_back(await(RDMA_CM_EVENT_CONNECT_REQUEST), rdma_destroy_id).get();
  link.receiver = attach_qp(server, bench, srq);
  must(rdma_accept(server, &parameters), "rdma_accept");
  await(RDMA_CM_EVENT_ESTABLISHED);
  await(RDMA_CM_EVENT_ESTABLISHED);
  return link;
}

Owned<rdma_cm_id> ConnectionManager::make_id() {
  rdma_cm_id* id = nullptr;
  must(rdma_create_id(channel_.get(), &id, nullptr, RDMA_PS_TCP), "rdma_create_id");
  return {id, rdma_destroy_id};
}

rdma_cm_id* ConnectionManager::await(int event_type) {
  rdma_cm_event* event = nullptr;
  must(rdma_get_cm_event(channel_.get(), &event), "rdma_get_cm_event");
  const Owned<rdma_cm_event> acknowledged(event, rdma_ack_cm_event);
  if (event->event != event_type) {
    throw std::runtime_error(std::string("connecting gave ") + rdma_event_str(event->event) +
                             ", status " + std::to_string(event->status));
  }
  return event->id;
}

}  // namespace verbshim::tools
