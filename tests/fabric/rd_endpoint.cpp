#include "tests/fabric/rd_endpoint.h"

namespace verbshim::test {

RdEndpoint::RdEndpoint(const Node& node, const RdSpec& spec)
    : node_(node),
      outbox_(node, {spec.depth, spec.capacity, spec.channel}),
      inbox_(node, node.pd(), {spec.depth, spec.capacity, spec.channel}, kGrhSize),
      qp_(make_qp(node.pd(), {.type = IBV_QPT_UD,
                              .send_cq = outbox_.cq(),
                              .recv_cq = inbox_.cq(),
                              .send_depth = spec.depth,
                              .recv_depth = spec.depth,
                              .sges = spec.sges,
                              .inline_bytes = spec.inline_bytes,
                              .send_ops = spec.send_ops})),
      address_(address_of(qp(), gid_index())) {
  activate_ud(qp());
  if (spec.receiving) post_receives(spec.depth);
}

Send RdEndpoint::addressed(const Address& peer, Send request) {
  Ah& route = routes_[{peer.gid.global.subnet_prefix, peer.gid.global.interface_id}];
  if (!route) route = node_.route(peer.gid);
  request.ah = route.get();
  request.qpn = peer.qpn;
  return request;
}

void RdEndpoint::send(const Address& peer, uint64_t seed, size_t length, Send how) {
  how.id = seed;
  how.sge = outbox_.compose(seed, length);
  post_send(qp(), addressed(peer, how));
}

ibv_wc_status RdEndpoint::perform(const Address& peer, const Send& request,
                                  const Operands& operands) {
  post_extended(qp(), addressed(peer, request), operands);
  return outbox_.outcome(request.id);
}

ibv_wc RdEndpoint::expect(uint64_t seed, size_t length) {
  const ibv_wc wc = next_completion(inbox_.cq());
  inbox_.verify(wc, seed, length);
  inbox_.post_again(qp(), wc);
  return wc;
}

ibv_wc RdEndpoint::deliver(RdEndpoint& receiver, uint64_t seed, size_t length, const Send& how) {
  send(receiver.address(), seed, length, how);
  outbox_.confirm(seed);
  return receiver.expect(seed, length);
}

}  // namespace verbshim::test
