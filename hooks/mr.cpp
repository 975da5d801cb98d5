// Memory regions stay the vendor's. The plugin notes what it needs to check a key before a copy.
#include "hooks/boundary.h"
#include "hooks/context.h"

namespace verbshim {
namespace {

using Kind = Region::Kind;

// A GPU's memory can be registered by its address, like any other. Memory that is paged on demand
// is the host's, and need not be mapped yet.
Kind kind_at(const void* base, uint64_t length, bool on_demand) {
  if (on_demand) return Kind::host;
  return Region::is_readable(base, length) ? Kind::unprobed : Kind::device;
}

Region describe(Kind kind, void* base, uint64_t iova, uint64_t length, unsigned access) {
  const bool on_demand = (access & IBV_ACCESS_ON_DEMAND) != 0;
  if (kind == Kind::host) kind = kind_at(base, length, on_demand);
  return {.key = 0,
          .pd = 0,
          .iova = (access & IBV_ACCESS_ZERO_BASED) != 0 ? 0 : iova,
          .length = length,
          .base = static_cast<std::byte*>(base),
          .mr = nullptr,
          .kind = kind,
          .writable = (access & IBV_ACCESS_LOCAL_WRITE) != 0,
          .on_demand = on_demand,
          .rkey = 0,
          .access = access,
          .dmabuf = nullptr};
}

// If this fails, the region works on the program's own device and on no standby.
void keep_dmabuf(const ibv_pd* pd, Region& region, int fd, uint64_t offset) {
  if (Context::of(pd->context).ctx.options.pool_standby.empty()) return;
  attempt([&] {
    region.dmabuf = std::make_shared<Region::Dmabuf>(
        Region::Dmabuf{Descriptor(fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1)), offset});
  });
}

int record(ibv_mr* mr, ibv_pd* pd, Region region) {
  region.key = mr->lkey;
  region.rkey = mr->rkey;
  region.pd = pd->handle;
  region.mr = mr;
  return returning_errno([&] { Context::of(pd->context).ctx.regions.add(region); });
}

ibv_mr* registered(
    ibv_mr* mr, ibv_pd* pd, const Region& region,
    void (*undo)(const DeviceOps&, ibv_mr*) = [](const DeviceOps& vendor, ibv_mr* made) {
      vendor.dereg_mr(made);
    }) {
  if (mr == nullptr || record(mr, pd, region) == 0) return mr;
  mr->context = pd->context;
  undo(Context::of(pd->context).vendor(), mr);
  errno = ENOMEM;
  return nullptr;
}

const DeviceOps& vendor_of(const ibv_pd* pd) { return Context::of(pd->context).vendor(); }

ibv_mr* reg_mr(ibv_pd* pd, void* address, size_t length, uint64_t iova, int access) {
  ibv_mr* mr = vendor_of(pd).reg_mr(pd, address, length, iova, access);
  if (mr == nullptr) return nullptr;
  return registered(mr, pd, describe(Kind::host, address, iova, length, access));
}

ibv_mr* reg_mr_ex(ibv_pd* pd, MrInitAttr* attr) {
  const bool in_host = (attr->comp_mask & MrInitAttr::kHasFd) == 0 &&
                       (attr->comp_mask & MrInitAttr::kHasAddress) != 0;
  const uint64_t iova = (attr->comp_mask & MrInitAttr::kHasIova) != 0
                            ? attr->iova
                            : reinterpret_cast<uintptr_t>(attr->addr);
  Region region = describe(in_host ? Kind::host : Kind::device, in_host ? attr->addr : nullptr,
                           iova, attr->length, attr->access);
  if ((attr->comp_mask & MrInitAttr::kHasFd) != 0) {
    keep_dmabuf(pd, region, attr->fd,
                (attr->comp_mask & MrInitAttr::kHasFdOffset) != 0 ? attr->fd_offset : 0);
  }
  return registered(vendor_of(pd).reg_mr_ex(pd, attr), pd, region);
}

ibv_mr* reg_dmabuf_mr(ibv_pd* pd, uint64_t offset, size_t length, uint64_t iova, int fd,
                      int access) {
  Region region = describe(Kind::device, nullptr, iova, length, access);
  keep_dmabuf(pd, region, fd, offset);
  return registered(vendor_of(pd).reg_dmabuf_mr(pd, offset, length, iova, fd, access), pd, region);
}

ibv_mr* reg_dm_mr(ibv_pd* pd, ibv_dm* dm, uint64_t offset, size_t length, unsigned access) {
  return registered(vendor_of(pd).reg_dm_mr(pd, dm, offset, length, access), pd,
                    describe(Kind::device, nullptr, 0, length, access));
}

ibv_mr* alloc_null_mr(ibv_pd* pd) {
  return registered(vendor_of(pd).alloc_null_mr(pd), pd,
                    describe(Kind::unbounded, nullptr, 0, 0, 0));
}

ibv_mr* import_mr(ibv_pd* pd, uint32_t handle) {
  return registered(vendor_of(pd).import_mr(pd, handle), pd,
                    describe(Kind::unbounded, nullptr, 0, 0, 0),
                    [](const DeviceOps& vendor, ibv_mr* made) { vendor.unimport_mr(made); });
}

// Takes the key out of use first, since the program may free the memory as soon as this returns.
// Returns false for a region that the plugin never knew.
bool withdraw(ibv_mr* mr, Region& region) {
  Context& state = Context::of(mr->context);
  if (state.inherited() || !state.ctx.regions.copy(mr->lkey, region)) return false;
  returning_errno([&] {
    if (const std::shared_ptr<Pool> pool = state.pool.existing())
      pool->linger().wait_for_region(mr->lkey);
  });
  // Hardware would have written the messages that have arrived by now.
  returning_errno([&] {
    state.ctx.poll_contexts.quiesce([](PollContext& polling) { polling.engine->progress(); });
  });
  state.ctx.regions.remove(mr->lkey, mr);
  returning_errno([&] {
    if (state.ctx.options.pool_standby.empty()) return;
    if (const std::shared_ptr<Pool> pool = state.pool.existing()) pool->withdraw(region);
  });
  return true;
}

int dereg_mr(ibv_mr* mr) {
  Region region{};
  const bool known = withdraw(mr, region);
  const int error = Context::of(mr->context).vendor().dereg_mr(mr);
  if (error != 0 && known) record(mr, mr->pd, region);
  return error;
}

void unimport_mr(ibv_mr* mr) {
  Region region{};
  withdraw(mr, region);
  Context::of(mr->context).vendor().unimport_mr(mr);
}

int rereg_mr(ibv_mr* mr, int flags, ibv_pd* pd, void* address, size_t length, int access) {
  Region region{};
  const bool known = withdraw(mr, region);
  const int error =
      Context::of(mr->context).vendor().rereg_mr(mr, flags, pd, address, length, access);
  const int changed = error == 0 ? flags : 0;
  if ((changed & IBV_REREG_MR_CHANGE_TRANSLATION) != 0) {
    region.base = static_cast<std::byte*>(address);
    region.dmabuf = nullptr;
    region.iova = reinterpret_cast<uintptr_t>(address);
    region.length = length;
    region.kind = kind_at(address, length, region.on_demand);
  }
  if ((changed & IBV_REREG_MR_CHANGE_ACCESS) != 0) {
    region.access = access;
    region.writable = (access & IBV_ACCESS_LOCAL_WRITE) != 0;
  }
  if (known) record(mr, (changed & IBV_REREG_MR_CHANGE_PD) != 0 ? pd : mr->pd, region);
  return error;
}

}  // namespace

void add_mr_hooks(DeviceOps& ops) {
  ops.alloc_null_mr = alloc_null_mr;
  ops.dereg_mr = dereg_mr;
  ops.import_mr = import_mr;
  ops.reg_dm_mr = reg_dm_mr;
  ops.reg_dmabuf_mr = reg_dmabuf_mr;
  ops.reg_mr = reg_mr;
  ops.reg_mr_ex = reg_mr_ex;
  ops.rereg_mr = rereg_mr;
  ops.unimport_mr = unimport_mr;
}

}  // namespace verbshim
