#include "tools/verbs/connections.h"

namespace verbshim::tools {
namespace {

void join(const Link& link, TestBed& bed, const Route& route) {
  activate(link.sender.get(), route, bed.exchange(link.receiver->qp_num));
  activate(link.receiver.get(), route, bed.exchange(link.sender->qp_num));
}

}  // namespace

void Path::post_receive(ibv_sge buffer, uint64_t id) const {
  ibv_recv_wr request{.wr_id = id, .next = nullptr, .sg_list = &buffer, .num_sge = 1};
  ibv_recv_wr* bad = nullptr;
  must(srq != nullptr ? ibv_post_srq_recv(srq, &request, &bad)
                      : ibv_post_recv(receiver, &request, &bad),
       "posting a receive");
}

void Path::post_send(ibv_sge buffer, unsigned flags) const {
  ibv_send_wr request = addressing;
  request.opcode = IBV_WR_SEND;
  request.sg_list = &buffer;
  request.num_sge = 1;
  request.send_flags = flags;
  ibv_send_wr* bad = nullptr;
  must(ibv_post_send(sender, &request, &bad), "ibv_post_send");
}

RcConnections::RcConnections(TestBed& bed, const OptionalVerbs& verbs, Setup setup)
    : bed_(bed), bench_(open(setup), verbs) {}

Owned<ibv_context> RcConnections::open(Setup setup) {
  Owned<ibv_context> context = open_device(bed_.choice.device);
  route_ = bed_.route(context.get());
  const bool takes_cm =
      route_.kind == "iWARP" || (setup == Setup::rdma_cm && route_.kind != "InfiniBand");
  return takes_cm ? manager_.emplace(bed_, route_).context() : std::move(context);
}

Path RcConnections::connect() {
  const Link& link = links_.emplace_back(
      manager_ ? manager_->connect(bench_, srq_.get())
               : Link{bench_.make_qp(IBV_QPT_RC), bench_.make_qp(IBV_QPT_RC, srq_.get())});
  if (!manager_) join(link, bed_, route_);
  return {link.sender.get(), link.receiver.get(), srq_.get()};
}

DatagramEndpoints::DatagramEndpoints(TestBed& bed, const OptionalVerbs& verbs)
    : bed_(bed),
      bench_(open_device(bed.choice.device), verbs),
      route_(bed.route(bench_.context.get())),
      ah_(own(ibv_create_ah(bench_.pd.get(), &route_.address), ibv_destroy_ah, "ibv_create_ah")) {}

ibv_qp* DatagramEndpoints::add() {
  ibv_qp* qp = qps_.emplace_back(bench_.make_qp(IBV_QPT_UD)).get();
  activate(qp, route_);
  return qp;
}

Path DatagramEndpoints::path(ibv_qp* sender, ibv_qp* receiver) {
  Path path{sender, receiver, nullptr};
  path.addressing.wr.ud = {ah_.get(), bed_.exchange(receiver->qp_num), kQkey};
  return path;
}

XrcConnection::XrcConnection(TestBed& bed, const OptionalVerbs& verbs)
    : bed_(bed), bench_(open_device(bed.choice.device), verbs), xrcd_(bench_.make_xrcd()) {
  ibv_qp_init_attr_ex attributes{};
  attributes.qp_type = IBV_QPT_XRC_RECV;
  attributes.comp_mask = IBV_QP_INIT_ATTR_XRCD;
  attributes.xrcd = xrcd_.get();
  link_.receiver =
      own(ibv_create_qp_ex(bench_.context.get(), &attributes), ibv_destroy_qp, "ibv_create_qp_ex");
  link_.sender = bench_.make_qp(IBV_QPT_XRC_SEND);
  join(link_, bed, bed.route(bench_.context.get()));
}

Path XrcConnection::add_srq() {
  Path path{link_.sender.get(), link_.receiver.get(),
            srqs_.emplace_back(bench_.make_xrc_srq(xrcd_.get())).get()};
  uint32_t number = 0;
  must(ibv_get_srq_num(path.srq, &number), "ibv_get_srq_num");
  path.addressing.qp_type.xrc.remote_srqn = bed_.exchange(number);
  return path;
}

}  // namespace verbshim::tools
