#pragma once

#include "emul/progress/backing_cq.h"
#include "emul/qp/queue_pair.h"

namespace verbshim {

// What the program holds in place of a vendor's CQ that has no room for ibv_cq_ex's entry points.
// It takes one completion at a time from the real one, so a batch that ends early leaves none here.
struct CqProxy {
  using PollCq = int (*)(ibv_cq*, int, ibv_wc*);

  // Whether ibv_poll_cq() can give all that the program asks for.
  static bool can_serve(const ibv_cq_init_attr_ex& attr);
  static CqProxy* of(ibv_cq* cq) {
    return cq->handle == kProxyHandle ? reinterpret_cast<CqProxy*>(cq) : nullptr;
  }
  static ibv_cq* real_of(ibv_cq* cq) {
    return cq != nullptr && cq->handle == kProxyHandle ? of(cq)->real : cq;
  }

  CqProxy(DeviceContext& ctx, int entries, ibv_comp_channel* channel, int vector);

  union {
    ibv_cq cq;
    ibv_cq_ex ex;
    std::byte room[sizeof(ibv_cq_ex) + 128];  // ibv_cq_ex grows between releases.
  };
  ibv_cq* real = nullptr;  // The CQ that `backing` owns. Both are fixed while the proxy is in use.
  std::atomic<PollCq> poll;  // The vendor's, until the real CQ has a shadow.
  std::optional<BackingCq> backing;

  // Held from ibv_start_poll() to ibv_end_poll(), before any other lock. Guards `current`.
  BatchLock batch;
  ibv_wc current{};
};

// Puts the real CQ in a field of the program's for the length of a call to the vendor.
class RealCqIn : NonCopyable {
 public:
  explicit RealCqIn(ibv_cq*& field) : field_(field), visible_(field) {
    if (ibv_cq* real = CqProxy::real_of(field); real != field) field = real;
  }
  ~RealCqIn() {
    if (field_ != visible_) field_ = visible_;
  }

 private:
  ibv_cq*& field_;
  ibv_cq* const visible_;
};

}  // namespace verbshim
