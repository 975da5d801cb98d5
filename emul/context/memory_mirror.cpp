#include "emul/context/memory_mirror.h"

namespace verbshim {

ibv_pd* MemoryMirror::twin_of(uint32_t pd) {
  Owned<ibv_pd>& twin = pds_[pd];
  if (!twin) twin = device.alloc_pd();
  return twin.get();
}

ibv_mr* MemoryMirror::register_again(const Region& region, ibv_pd* pd) const {
  const auto access = static_cast<int>(region.access);
  if (region.dmabuf) {
    return device.ops.reg_dmabuf_mr(pd, region.dmabuf->offset, region.length, region.iova,
                                    region.dmabuf->file.get(), access);
  }
  // An adapter's own memory and an imported region have no address in this process.
  if (region.base == nullptr && !region.on_demand) fail(EOPNOTSUPP);
  return device.ops.reg_mr(pd, region.base, region.length, region.iova, access);
}

const ibv_mr* MemoryMirror::twin_of(const Region& region) try {
  if (const auto found = mrs_.find(region.key); found != mrs_.end()) return found->second.get();
  const NoCancel no_cancel;
  ibv_pd* pd = twin_of(region.pd);
  Owned<ibv_mr> twin(check(register_again(region, pd)), {device.ops.dereg_mr});
  twin->context = device.context();
  twin->pd = pd;
  return mrs_.emplace(region.key, std::move(twin)).first->second.get();
} catch (const std::exception& error) {
  const bool may_be_the_limit = errno_of(error) == ENOMEM && lockable_bytes() != UINT64_MAX;
  log(LogLevel::error, "%s: this standby cannot register %ju bytes of the program's: %s%s",
      device.name(), uintmax_t{region.length}, error.what(),
      may_be_the_limit ? "; they count twice against RLIMIT_MEMLOCK (ulimit -l)" : "");
  return nullptr;
}

std::optional<uint32_t> MemoryMirror::lkey_for(uint32_t lkey) {
  const Region* region = regions_.find(lkey);
  const ibv_mr* twin = region != nullptr ? twin_of(*region) : nullptr;
  return twin != nullptr ? std::optional(twin->lkey) : std::nullopt;
}

std::optional<uint32_t> MemoryMirror::rkey_for(uint32_t rkey, uint32_t pd) {
  constexpr unsigned kAnyRemote =
      IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
  const Region* region = regions_.find_remote(rkey);
  if (region == nullptr || region->pd != pd || (region->access & kAnyRemote) == 0) {
    return std::nullopt;
  }
  const ibv_mr* twin = twin_of(*region);
  return twin != nullptr ? std::optional(twin->rkey) : std::nullopt;
}

Owned<ibv_mr> MemoryMirror::take(uint32_t lkey) {
  auto node = mrs_.extract(lkey);
  return node ? std::move(node.mapped()) : nullptr;
}

}  // namespace verbshim
