#pragma once

#include "emul/pool/pool.h"
#include "emul/srq/shared_queue.h"
#include "emul/xrc/domain.h"

namespace verbshim {

// An XRC SRQ: an emulated SRQ that senders reach through the pool, by its number.
class XrcSrq final : public SharedQueue, private Receiver, private Watcher {
 public:
  XrcSrq(std::shared_ptr<Pool> pool, XrcDomain& domain, CompletionQueue& completions,
         ibv_srq_init_attr_ex& init);
  ~XrcSrq() override;

  [[nodiscard]] uint32_t number() const override { return Receiver::number; }

 private:
  Admission admit(uint32_t via, uint32_t source) override { return domain_.admit(via, source); }
  void note_bad_receive(uint32_t via) override;
  void note_violation(uint32_t via) override { domain_.fail_target(via, IBV_EVENT_QP_ACCESS_ERR); }
  Time on_wake(Time now) override;
  void leave();

  XrcDomain& domain_;
  Users::Use domain_use_;
  const std::shared_ptr<Pool> pool_;
  CqUse completions_;
  Descriptor bell_;  // A copy, since the reactor takes each descriptor once.
  Reactor& reactor_;
};

}  // namespace verbshim
