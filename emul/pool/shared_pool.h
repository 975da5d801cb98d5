#pragma once

#include "emul/pool/pool.h"

namespace verbshim {

// A context's pool. It goes with its last user, since closing a device may not call librdmacm.
class SharedPool {
 public:
  explicit SharedPool(Host& host) : host_(host) {}

  std::shared_ptr<Pool> get() {
    const Guard guard(lock_);
    std::shared_ptr<Pool> pool = pool_.lock();
    if (!pool) pool_ = pool = std::make_shared<Pool>(host_);
    return pool;
  }

  // Null if nothing uses one.
  std::shared_ptr<Pool> existing() {
    const Guard guard(lock_);
    return pool_.lock();
  }

 private:
  Host& host_;
  Lock lock_;  // Guards `pool_`.
  std::weak_ptr<Pool> pool_;
};

}  // namespace verbshim
