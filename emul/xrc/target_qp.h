#pragma once

#include "emul/pool/pool.h"
#include "emul/xrc/domain.h"

namespace verbshim {

// A handle on an XRC receive queue pair, which is only an entry in its domain's table. It owns one
// reference to that, and the domain's lock guards the state.
class XrcTargetQp final : public QueuePair {
 public:
  // Opens `number`, or creates a queue pair if that is zero.
  XrcTargetQp(XrcDomain& domain, SharedPool& pool, const ibv_qp_init_attr_ex& attr, uint32_t number)
      : QueuePair(domain.ctx(), attr), domain_(domain), pool_(pool) {
    ibv_qp& qp = proxy_.qp;
    qp.send_cq = qp.recv_cq = nullptr;
    qp.srq = nullptr;
    qp.qp_num = domain.open_target(qp, number);
    qp.state = domain.query_target(qp.qp_num).qp_state;
  }
  ~XrcTargetQp() override {
    if (open_) domain_.close_target(proxy_.qp);
  }

  void modify(ibv_qp_attr& attr, int mask) override {
    between_requests([&] { domain_.modify_target(proxy_.qp.qp_num, attr, mask); });
  }
  void query(ibv_qp_attr& attr, int /*mask*/, ibv_qp_init_attr& init) override {
    attr = domain_.query_target(proxy_.qp.qp_num);
    init = {};
    describe(attr, init);
  }
  void close() override {
    between_requests([this] {
      if (std::exchange(open_, false)) domain_.close_target(proxy_.qp);
    });
  }

 private:
  template <typename Change>
  // This context's SRQs follow a change before the verb returns; other processes get an event.
  void between_requests(Change change) {
    const std::shared_ptr<Pool> pool = pool_.existing();
    if (!pool) return change();
    const Guard guard(pool->lock());
    pool->progress();
    change();
    pool->review_admissions();
  }

  XrcDomain& domain_;
  SharedPool& pool_;
  bool open_ = true;
};

}  // namespace verbshim
