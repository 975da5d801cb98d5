#pragma once

#include "emul/pool/pool.h"
#include "emul/rd/addresses.h"
#include "emul/srq/shared_queue.h"
#include "emul/xrc/domain.h"
#include "hooks/hooks.h"
#include "hooks/object_table.h"
#include "hooks/qp_records.h"

namespace verbshim {

// Owns all of the plugin's state for one open context, and decides what is emulated there. Each
// public member has its own lock.
class Context : NonCopyable {
 public:
  struct Features {
    bool srq = false;
    bool xrc = false;
    bool rd = false;
  };

  Context(const Platform& provider, ibv_context* context, Options options);

  // One load, from a field that libibverbs keeps for old programs and that none of them read.
  static Context& of(ibv_context* context) {
    return *reinterpret_cast<Context*>(context->ops._compat_async_event);
  }
  // False for a new context at the address of this one's.
  [[nodiscard]] bool is_behind(ibv_context* context) const {
    return reinterpret_cast<const Context*>(context->ops._compat_async_event) == this;
  }

  DeviceContext ctx;
  CqTable cqs{ctx};
  QpRecords qp_records{ctx};
  Addresses addresses{ctx.poll_contexts};
  SharedPool pool{ctx};
  ObjectTable objects;
  const Platform& platform;

  [[nodiscard]] const DeviceOps& vendor() const { return ctx.device.ops; }
  [[nodiscard]] bool inherited() const { return generation_ != fork_generation(); }

  void adopt(const DeviceOps& vendor_ops);
  void unhook();
  // Whether the context needs its hooks, by what the device reports.
  bool may_emulate();
  [[nodiscard]] bool is_open() const;
  // What is emulated here whatever the program asks for. The context must be open. From the first
  // call on, the device's limits are known.
  const Features& features();
  // Whether to emulate a verb with this setting. `is_native` is asked only under auto.
  template <typename IsNative>
  bool emulates(Emulation setting, IsNative is_native) {
    if (setting == Emulation::off) return false;
    features();
    return setting == Emulation::always || (has_rc() && !is_native());
  }
  // Logs, the first time, that the verb with this setting is emulated.
  void announce(const Emulation& setting, const char* verb);
  // Puts the merging descriptor in the place of the kernel's, and returns it.
  int take_over_events(int real_fd);
  // Called before each emulated object is made; until then the data path is the vendor's alone.
  void begin_emulating();
  // From now on a post first makes room in a CQ that has outgrown the device's.
  void begin_pacing();

  // Throws EINVAL for a domain that is not this context's.
  XrcDomain& domain(ibv_xrcd* xrcd) const;
  void note_pd(ibv_pd* pd);
  void forget_pd(const ibv_pd* pd, uint32_t handle);
  // For a parent domain, the protection domain inside it; otherwise `pd`.
  ibv_pd* without_parent(ibv_pd* pd);
  // Takes down what the program left open, while the vendor's context still works.
  void shut_down();

 private:
  // Trying RC would give every program that queries the device a queue pair. EFA and early mana
  // report no RDMA reads, and early mana's provider cannot post at all.
  [[nodiscard]] bool has_rc() const { return posts_sends_ && ctx.capabilities.reports_rc(); }
  void set_ops(const DeviceOps& ops);

  const unsigned generation_ = fork_generation();

  // These two are written only while the context opens.
  bool posts_sends_ = false;
  bool has_every_op_ = false;  // The vendor has each verb that could be emulated.

  Lock setup_;  // Guards the next four fields. Taken before process_lock().
  std::vector<const Emulation*> announced_;
  bool pacing_ = false;
  std::optional<Features> features_;
  bool emulating_ = false;

  Lock pds_lock_;                              // A leaf. Guards `pds_`.
  std::unordered_map<uint32_t, ibv_pd*> pds_;  // By handle.
};

// Each file of hooks adds its own to the table.
void add_device_hooks(DeviceOps& ops);
void add_ah_hooks(DeviceOps& ops);
void add_mr_hooks(DeviceOps& ops);
void add_cq_hooks(DeviceOps& ops);
void add_srq_hooks(DeviceOps& ops);
void add_qp_hooks(DeviceOps& ops);
void add_qp_creation_hooks(DeviceOps& ops);
void add_xrcd_hooks(DeviceOps& ops);
void add_cq_data_hooks(DeviceOps& ops);
void add_srq_data_hooks(DeviceOps& ops);
void add_qp_data_hooks(DeviceOps& ops);
void add_paced_data_hooks(DeviceOps& ops);

}  // namespace verbshim
