#pragma once

#include "emul/pool/pool.h"
#include "emul/srq/shared_queue.h"
#include "emul/xrc/domain.h"

namespace verbshim {

// An XRC SRQ: an emulated SRQ that senders reach through the pool, by its number. The pool's lock
// guards its RxEndpoint, and the receive queue has its own.
class XrcSrq final : public SharedQueue, private RxEndpoint, private Watcher {
 public:
  XrcSrq(std::shared_ptr<Pool> pool, XrcDomain& domain, CompletionQueue& completions,
         ibv_srq_init_attr_ex& init);
  ~XrcSrq() override;

  [[nodiscard]] uint32_t number() const override { return RxEndpoint::number; }

 private:
  Admission admit(uint32_t recv_qpn, uint32_t source) override {
    return domain_.admit(recv_qpn, source);
  }
  void note_bad_receive(uint32_t recv_qpn) override;
  void note_violation(uint32_t recv_qpn) override {
    domain_.fail_target(recv_qpn, IBV_EVENT_QP_ACCESS_ERR);
  }
  Time on_wake(Time now) override;
  void leave();

  XrcDomain& domain_;
  const std::shared_ptr<Pool> pool_;
  CqUse completions_;
  Descriptor changes_fd_;  // A copy, since the reactor takes each descriptor once.
  Reactor& reactor_;
};

}  // namespace verbshim
