#include "tools/verbs/workbench.h"

#include <fcntl.h>

namespace verbshim::tools {

Owned<ibv_context> open_device(const std::string& name) {
  const auto list = own(ibv_get_device_list(nullptr), ibv_free_device_list, "ibv_get_device_list");
  for (ibv_device** device = list.get(); *device != nullptr; ++device) {
    if (name == ibv_get_device_name(*device)) {
      return own(ibv_open_device(*device), ibv_close_device, "ibv_open_device");
    }
  }
  fail("ibv_open_device", ENODEV);
}

std::string transport_of(ibv_context* context, uint8_t port) {
  if (context->device->transport_type == IBV_TRANSPORT_IWARP) return "iWARP";
  ibv_port_attr attributes{};
  must(ibv_query_port(context, port, &attributes), "ibv_query_port");
  return attributes.link_layer == IBV_LINK_LAYER_ETHERNET ? "RoCE" : "InfiniBand";
}

Workbench::Workbench(Owned<ibv_context> opened, const OptionalVerbs& wanted)
    : verbs(wanted),
      context(std::move(opened)),
      pd(own(ibv_alloc_pd(context.get()), ibv_dealloc_pd, "ibv_alloc_pd")) {
  for (Owned<ibv_cq>* cq : {&send_cq, &receive_cq}) {
    ibv_cq_init_attr_ex attributes{};
    attributes.cqe = 4 * verbs.depth;
    attributes.wc_flags = IBV_WC_STANDARD_FLAGS;
    *cq = verbs.cq_ex ? own(ibv_cq_ex_to_cq(ibv_create_cq_ex(context.get(), &attributes)),
                            ibv_destroy_cq, "ibv_create_cq_ex")
                      : own(ibv_create_cq(context.get(), static_cast<int>(attributes.cqe), nullptr,
                                          nullptr, 0),
                            ibv_destroy_cq, "ibv_create_cq");
  }
}

ibv_qp_init_attr_ex Workbench::describe_qp(ibv_qp_type type, ibv_srq* srq) const {
  const bool receives = srq == nullptr && type != IBV_QPT_XRC_SEND;
  ibv_qp_init_attr_ex attributes{};
  attributes.send_cq = send_cq.get();
  attributes.recv_cq = type == IBV_QPT_XRC_SEND ? nullptr : receive_cq.get();
  attributes.srq = srq;
  attributes.cap = {verbs.depth, receives ? verbs.depth : 0, 1, receives ? 1U : 0,
                    verbs.inline_bytes};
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
  ibv_srq_init_attr attributes{.srq_context = nullptr, .attr = {verbs.depth, 1, 0}};
  return own(ibv_create_srq(pd.get(), &attributes), ibv_destroy_srq, "ibv_create_srq");
}

Owned<ibv_xrcd> Workbench::make_xrcd() const {
  ibv_xrcd_init_attr attributes{
      .comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, .fd = -1, .oflags = O_CREAT};
  return own(ibv_open_xrcd(context.get(), &attributes), ibv_close_xrcd, "ibv_open_xrcd");
}

Owned<ibv_srq> Workbench::make_xrc_srq(ibv_xrcd* xrcd) const {
  ibv_srq_init_attr_ex attributes{};
  attributes.attr = {verbs.depth, 1, 0};
  attributes.comp_mask =
      IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
  attributes.srq_type = IBV_SRQT_XRC;
  attributes.pd = pd.get();
  attributes.xrcd = xrcd;
  attributes.cq = receive_cq.get();
  return own(ibv_create_srq_ex(context.get(), &attributes), ibv_destroy_srq, "ibv_create_srq_ex");
}

}  // namespace verbshim::tools
