#pragma once

#include <map>

#include "emul/transport/endpoints.h"
#include "emul/xrc/domain_locator.h"
#include "emul/xrc/target_table.h"

namespace verbshim {

// One ibv_open_xrcd(). It owns this process's handles on the domain's receive queue pairs.
// librdmacm opens and closes domains under its global mutex, so nothing here takes the pool's lock.
class XrcDomain final : private Watcher, NonCopyable {
 public:
  XrcDomain(DeviceContext& ctx, int fd, int oflags);
  ~XrcDomain();

  ibv_xrcd* xrcd() { return &visible_.xrcd; }
  static XrcDomain& of(ibv_xrcd* xrcd) { return *reinterpret_cast<Visible*>(xrcd)->owner; }
  [[nodiscard]] DeviceContext& ctx() const { return ctx_; }
  // It is written, and never read, after each change to a receive queue pair.
  [[nodiscard]] int changes_fd() const { return fds_[1].get(); }

  // A target is an IBV_QPT_XRC_RECV queue pair, as in the specification. It is known by the handle
  // that gets its events. A `number` of zero creates one.
  uint32_t open_target(ibv_qp& handle, uint32_t number);
  void close_target(ibv_qp& handle);
  void modify_target(uint32_t number, const ibv_qp_attr& attr, int mask);
  ibv_qp_attr query_target(uint32_t number);

  // For the pool.
  Admission admit(uint32_t recv_qpn, uint32_t source);
  void fail_target(uint32_t number, ibv_event_type cause);

 private:
  struct Visible {
    ibv_xrcd xrcd;
    XrcDomain* owner;
  };
  struct Handle {
    uint32_t number;
    uint32_t failures_reported;
  };

  DomainFds enter(int fd, int oflags);
  Time on_wake(Time now) override;
  void announce_change() const;
  void leave_reactor();

  Visible visible_;
  DeviceContext& ctx_;
  Reactor& reactor_;
  std::optional<DomainLocator> locator_;  // None for a private domain.
  const DomainFds fds_;

  Lock lock_;  // Guards what follows. Taken after the pool's lock.
  TargetTable table_;
  std::map<ibv_qp*, Handle> handles_;
  // Queue pairs that only other processes keep alive. Nothing announces that the last was killed,
  // so their admissions lapse after a while.
  std::vector<uint32_t> remote_targets_;
  Time recheck_at_ = kNever;
};

}  // namespace verbshim
