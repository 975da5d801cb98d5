#pragma once

#include "emul/pool/pool.h"
#include "emul/xrc/domain.h"

namespace verbshim {

// A handle on an XRC receive queue pair, which is only an entry in its domain's table.
class XrcTargetQp final : public QueuePair {
 public:
  // Opens `number`, or creates a queue pair if that is zero.
  XrcTargetQp(XrcDomain& domain, SharedPool& pool, const ibv_qp_init_attr_ex& attr,
              uint32_t number);
  ~XrcTargetQp() override;

  void modify(ibv_qp_attr& attr, int mask) override;
  void query(ibv_qp_attr& attr, int mask, ibv_qp_init_attr& init) override;
  void close() override;

 private:
  template <typename Change>
  void between_requests(Change change);

  XrcDomain& domain_;
  Users::Use domain_use_;
  SharedPool& pool_;
  bool open_ = true;
};

}  // namespace verbshim
