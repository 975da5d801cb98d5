// The device's own shared receive queues, for the personality that has them.

#include <algorithm>

#include "tests/sim/objects.h"

namespace sim {
namespace {

ibv_srq* create_srq(ibv_pd* pd, ibv_srq_init_attr* init) {
  const Lock lock(pd->context);
  if (network().personality.srq_claim != SrqClaim::honest) return refuse(EINVAL);
  if (fails("create_srq")) return nullptr;
  Srq& srq = create<Srq>(pd->context);
  srq.pd = pd;
  srq.capacity = init->attr.max_wr;
  ++own<Pd>(pd).users;
  ++host_of(pd->context).usage.srqs;
  return &srq;
}

int destroy_srq(ibv_srq* srq) {
  const Lock lock(srq->context);
  if (release_fails("destroy_srq")) return errno;
  if (!own<Srq>(srq).release()) return errno = EBUSY;
  state_of(srq->context).objects.take(srq->handle);
  return 0;
}

int post_srq_recv(ibv_srq* public_srq, ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  const Lock lock(public_srq->context);
  Srq& srq = own<Srq>(public_srq);
  for (Qp* member : srq.members) {
    if (std::exchange(member->peer_waits_for_receive, false)) wake_peer(*member);
  }
  for (; wr != nullptr; wr = wr->next) {
    if (wr->num_sge != 1 || srq.receives.size() == srq.capacity || fails("post_srq_recv")) {
      *bad_wr = wr;
      return ENOMEM;
    }
    srq.receives.push() = {wr->wr_id, {{*wr->sg_list}, 1}};
  }
  return 0;
}

}  // namespace

bool Srq::release() {
  if (!members.empty()) return false;
  --own<Pd>(pd).users;
  --host_of(context).usage.srqs;
  return true;
}

void add_srq_ops(Ops& ops) {
  if (network().personality.srq_claim == SrqClaim::none) return;
  const ibv_context_ops& slots = ops.slots.context.ops;
  ops.set(slots._compat_create_srq, create_srq);
  ops.set(slots._compat_destroy_srq, destroy_srq);
  ops.set(slots.post_srq_recv, post_srq_recv);
}

}  // namespace sim
