#include "emul/xrc/xrc_srq.h"

#include "emul/random.h"

namespace verbshim {

XrcSrq::XrcSrq(std::shared_ptr<Pool> pool, XrcDomain& domain, CompletionQueue& completions,
               ibv_srq_init_attr_ex& init)
    : SharedQueue(domain.host(), init.pd, init.attr, init.srq_context),
      Receiver(wire::Service::xrc, init.pd, SharedQueue::queue(), completions),
      domain_(domain),
      domain_use_(domain.users),
      pool_(std::move(pool)),
      completions_(*pool_, completions, true),
      bell_(fcntl(domain.bell(), F_DUPFD_CLOEXEC, 0)),
      reactor_(Reactor::instance()) {
  max_sge = init.attr.max_sge;
  incarnation = random_id();
  pool_->open();
  reactor_.add(*this);
  try {
    reactor_.watch_edges(*this, bell_.get());
    const Guard guard(pool_->lock());
    pool_->add_with_free_number(*this, kFirstXrcSrq, kFirstXrcTarget - 1);
  } catch (const std::exception&) {
    leave();
    throw;
  }
}

XrcSrq::~XrcSrq() {
  pool_->linger(nullptr);
  leave();
}

void XrcSrq::leave() {
  reactor_.unwatch(bell_.get());
  reactor_.remove(*this);
  const Guard guard(pool_->lock());
  pool_->remove(static_cast<Receiver&>(*this));
}

// The failed completion has told the program why.
void XrcSrq::note_bad_receive(uint32_t via) {
  domain_.fail_target(via, IBV_EVENT_QP_LAST_WQE_REACHED);
}

// Some process has changed a receive queue pair, which may end the RDMA that goes through it.
Time XrcSrq::on_wake(Time /*now*/) {
  const Guard guard(pool_->lock());
  pool_->review_admissions();
  return kNever;
}

}  // namespace verbshim
