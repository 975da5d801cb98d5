#include "emul/xrc/xrc_srq.h"

namespace verbshim {

XrcSrq::XrcSrq(std::shared_ptr<Pool> pool, XrcDomain& domain, CompletionQueue& completions,
               ibv_srq_init_attr_ex& init)
    : SharedQueue(domain.ctx(), init.pd, init.attr, init.srq_context),
      RxEndpoint(wire::Service::xrc, init.pd, SharedQueue::queue(), completions),
      domain_(domain),
      pool_(std::move(pool)),
      completions_(*pool_, completions, true),
      changes_fd_(fcntl(domain.changes_fd(), F_DUPFD_CLOEXEC, 0)),
      reactor_(Reactor::instance()) {
  max_sge = init.attr.max_sge;
  incarnation = random_id();
  pool_->open();
  reactor_.add(*this);
  try {
    reactor_.watch(*this, changes_fd_.get(), true);
    pool_->listen_on_a_free_number(*this, kFirstXrcSrq, kFirstXrcTarget - 1);
  } catch (const std::exception&) {
    leave();
    throw;
  }
}

XrcSrq::~XrcSrq() {
  pool_->linger().wait_for(nullptr);
  leave();
}

void XrcSrq::leave() {
  reactor_.unwatch(changes_fd_.get());
  reactor_.remove(*this);
  pool_->remove(*this);
}

// The failed completion has told the program why.
void XrcSrq::note_bad_receive(uint32_t recv_qpn) {
  domain_.fail_target(recv_qpn, IBV_EVENT_QP_LAST_WQE_REACHED);
}

// Some process has changed a receive queue pair, which may end the RDMA that goes through it.
Time XrcSrq::on_wake(Time /*now*/) {
  const Guard guard(pool_->lock());
  pool_->review_admissions();
  return kNever;
}

}  // namespace verbshim
