#include "emul/xrc/target_qp.h"

namespace verbshim {

XrcTargetQp::XrcTargetQp(XrcDomain& domain, SharedPool& pool, const ibv_qp_init_attr_ex& attr,
                         uint32_t number)
    : QueuePair(domain.ctx(), attr), domain_(domain), domain_use_(domain.users), pool_(pool) {
  ibv_qp& qp = proxy_.qp;
  qp.send_cq = qp.recv_cq = nullptr;
  qp.srq = nullptr;
  qp.qp_num = domain.open_target(qp, number);
  qp.state = domain.query_target(qp.qp_num).qp_state;
}

XrcTargetQp::~XrcTargetQp() {
  if (open_) domain_.close_target(proxy_.qp);
}

// This context's SRQs follow a change before the verb returns; other processes hear the bell.
template <typename Change>
void XrcTargetQp::between_requests(Change change) {
  const std::shared_ptr<Pool> pool = pool_.existing();
  if (!pool) return change();
  const Guard guard(pool->lock());
  pool->progress();
  change();
  pool->review_admissions();
}

void XrcTargetQp::modify(ibv_qp_attr& attr, int mask) {
  between_requests([&] { domain_.modify_target(proxy_.qp.qp_num, attr, mask); });
}

void XrcTargetQp::close() {
  between_requests([this] {
    if (std::exchange(open_, false)) domain_.close_target(proxy_.qp);
  });
}

void XrcTargetQp::query(ibv_qp_attr& attr, int /*mask*/, ibv_qp_init_attr& init) {
  attr = domain_.query_target(proxy_.qp.qp_num);
  init = {};
  describe(attr, init);
}

}  // namespace verbshim
