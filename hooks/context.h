#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <unordered_map>

#include "emul/host.h"
#include "emul/pool/shared_pool.h"
#include "emul/rd/addresses.h"
#include "emul/srq/shared_queue.h"
#include "emul/xrc/domain.h"
#include "hooks/cq_table.h"
#include "hooks/hooks.h"

namespace verbshim {

// The plugin's state for one open context.
class Context {
 public:
  struct Features {
    bool srq = false;
    bool xrc = false;
    bool rd = false;
  };

  Context(const Platform& provider, ibv_context* context, Options options);
  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  // One load, from a field that libibverbs keeps for old programs and that none of them read.
  static Context& of(ibv_context* context) {
    return *reinterpret_cast<Context*>(context->ops._compat_async_event);
  }

  Host host;
  CqTable cqs{host};
  Addresses addresses{host.gates};
  SharedPool pool{host};
  const Platform& platform;

  [[nodiscard]] const DeviceOps& vendor() const { return host.device.ops; }
  [[nodiscard]] bool inherited() const { return generation_ != fork_generation(); }

  void adopt(const DeviceOps& vendor_ops);
  void unhook();
  // What is emulated here. The context must have finished opening.
  const Features& features();
  // Puts the merging descriptor in the place of the kernel's, and returns it.
  int take_over_events(int real_fd);
  // Called before each emulated object is made; until then the data path is the vendor's alone.
  void begin_emulating();

  ibv_qp* keep(std::unique_ptr<QueuePair> qp);
  ibv_srq* keep(std::unique_ptr<SharedQueue> srq);
  ibv_xrcd* keep(std::unique_ptr<XrcDomain> domain);
  void discard(XrcDomain& domain);
  void discard(QueuePair& qp);
  void discard(SharedQueue& srq);
  // Throws EINVAL for a domain that is not this context's.
  XrcDomain& domain(ibv_xrcd* xrcd) const;
  bool uses(const ibv_pd* pd);
  // Takes down what the program left open, while the vendor's context still works.
  void shut_down();

 private:
  void set_ops(const DeviceOps& ops);
  template <typename Object>
  void keep_in(std::unordered_map<Object*, std::unique_ptr<Object>>& objects,
               std::unique_ptr<Object> object, const ibv_pd* pd);
  template <typename Object>
  void discard_from(std::unordered_map<Object*, std::unique_ptr<Object>>& objects, Object& object,
                    const ibv_pd* pd);

  const unsigned generation_ = fork_generation();

  Lock setup_;  // Guards the next two fields. Taken before process_lock().
  std::optional<Features> features_;
  bool emulating_ = false;

  Lock objects_;  // A leaf. Guards the maps.
  std::unordered_map<const ibv_pd*, unsigned> pd_users_;
  std::unordered_map<XrcDomain*, std::unique_ptr<XrcDomain>> domains_;
  std::unordered_map<SharedQueue*, std::unique_ptr<SharedQueue>> srqs_;
  std::unordered_map<QueuePair*, std::unique_ptr<QueuePair>> qps_;
};

// Each file of hooks adds its own to the table.
void add_device_hooks(DeviceOps& ops);
void add_ah_hooks(DeviceOps& ops);
void add_mr_hooks(DeviceOps& ops);
void add_cq_hooks(DeviceOps& ops);
void add_srq_hooks(DeviceOps& ops);
void add_qp_hooks(DeviceOps& ops);
void add_xrcd_hooks(DeviceOps& ops);
void add_cq_data_hooks(DeviceOps& ops);
void add_srq_data_hooks(DeviceOps& ops);
void add_qp_data_hooks(DeviceOps& ops);

}  // namespace verbshim
