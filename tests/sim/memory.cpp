// Protection domains and what lives in them: memory regions, windows and address handles.

#include <sys/mman.h>

#include "tests/sim/objects.h"

namespace sim {
namespace {

constexpr uint64_t page_size = 4096;
constexpr unsigned remote_access =
    IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;

void add_key(Region& region) {
  Host& host = host_of(region.pd->context);
  const uint32_t index = host.keys.add(std::make_unique<Region*>(&region));
  region.key = (index + 1) << 8 | ++host.next_key_tag;
  ++own<Pd>(region.pd).users;
}

void remove_key(const Region& region) {
  host_of(region.pd->context).keys.take((region.key >> 8) - 1);
  --own<Pd>(region.pd).users;
}

Region* find_region(ibv_pd* pd, uint32_t key) {
  Region** region = host_of(pd->context).keys.find((key >> 8) - 1);
  return region != nullptr && (*region)->key == key && (*region)->pd == pd ? *region : nullptr;
}

struct Mr : ibv_mr {
  // libibverbs reads these two, straight behind the public struct.
  enum Kind : int { ordinary = 0, dma_buf = 3 } kind;
  int access;

  Region region;
  uint64_t pinned;
  void* mapping;  // Of a dma-buf, at an address that only the device knows.
  size_t mapping_size;

  void pin(uint64_t bytes) {
    network().locked += bytes - pinned;
    host_of(context).usage.pinned_bytes += static_cast<int64_t>(bytes - pinned);
    pinned = bytes;
  }
  bool release() {
    remove_key(region);
    pin(0);
    if (mapping != nullptr) munmap(mapping, mapping_size);
    --host_of(context).usage.mrs;
    return true;
  }
};

struct Mw : ibv_mw {
  Region region;
  [[nodiscard]] bool release() const {
    remove_key(region);
    return true;
  }
};

uint64_t page_span(const void* start, uint64_t length) {
  const uint64_t offset = reinterpret_cast<uintptr_t>(start) % page_size;
  return (offset + length + page_size - 1) / page_size * page_size;
}

ibv_pd* alloc_pd(ibv_context* context) {
  const Lock lock(context);
  if (fails("alloc_pd")) return nullptr;
  ++host_of(context).usage.pds;
  return &create<Pd>(context);
}

Mr& add_mr(ibv_pd* pd, void* memory, size_t length, uint64_t iova, int access) {
  Mr& mr = create<Mr>(pd->context);
  mr.access = access;
  mr.region = {pd, static_cast<uint8_t*>(memory), iova, length, unsigned(access), 0, false};
  add_key(mr.region);
  mr.lkey = mr.rkey = mr.region.key;
  ++host_of(pd->context).usage.mrs;
  return mr;
}

ibv_mr* reg_mr(ibv_pd* pd, void* memory, size_t length, uint64_t iova, int access) {
  const Lock lock(pd->context);
  if (fails("reg_mr")) return nullptr;
  const bool remotely_written =
      (access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) != 0;
  if (length == 0 || (remotely_written && (access & IBV_ACCESS_LOCAL_WRITE) == 0)) {
    return refuse(EINVAL);
  }
  if ((access & IBV_ACCESS_ON_DEMAND) != 0) return refuse(EOPNOTSUPP);
  const uint64_t pages = page_span(memory, length);
  if (network().locked + pages > network().locked_limit) return refuse(ENOMEM);
  Mr& mr = add_mr(pd, memory, length, (access & IBV_ACCESS_ZERO_BASED) != 0 ? 0 : iova, access);
  mr.pin(pages);
  return &mr;
}

// Any file that can be mapped stands for a dma-buf.
ibv_mr* reg_dmabuf_mr(ibv_pd* pd, uint64_t offset, size_t length, uint64_t iova, int fd,
                      int access) {
  const Lock lock(pd->context);
  if (fails("reg_dmabuf_mr")) return nullptr;
  void* mapping = mmap(nullptr, offset + length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (mapping == MAP_FAILED) return nullptr;
  Mr& mr = add_mr(pd, static_cast<uint8_t*>(mapping) + offset, length, iova, access);
  mr.kind = Mr::dma_buf;
  mr.mapping = mapping;
  mr.mapping_size = offset + length;
  return &mr;
}

int rereg_mr(ibv_mr* public_mr, int changes, ibv_pd* pd, void* memory, size_t length, int access) {
  const Lock lock(public_mr->context);
  if (fails("rereg_mr")) return errno;
  Mr& mr = own<Mr>(public_mr);
  remove_key(mr.region);
  if ((changes & IBV_REREG_MR_CHANGE_PD) != 0) mr.region.pd = pd;
  if ((changes & IBV_REREG_MR_CHANGE_ACCESS) != 0) mr.region.access = access;
  if ((changes & IBV_REREG_MR_CHANGE_TRANSLATION) != 0) {
    mr.region.memory = static_cast<uint8_t*>(memory);
    mr.region.iova = reinterpret_cast<uintptr_t>(memory);
    mr.region.length = length;
    mr.pin(page_span(memory, length));
  }
  add_key(mr.region);
  mr.lkey = mr.rkey = mr.region.key;
  return 0;
}

ibv_mw* alloc_mw(ibv_pd* pd, ibv_mw_type type) {
  const Lock lock(pd->context);
  if (fails("alloc_mw")) return nullptr;
  Mw& window = create<Mw>(pd->context);
  window.pd = window.region.pd = pd;
  window.type = type;
  window.region.is_window = true;
  add_key(window.region);
  window.rkey = window.region.key;
  return &window;
}

ibv_ah* create_ah(ibv_pd* pd, ibv_ah_attr* path) {
  const Lock lock(pd->context);
  if (fails("create_ah")) return nullptr;
  if (is_iwarp()) return refuse(EOPNOTSUPP);
  const bool needs_gid = network().personality.link != Link::infiniband;
  if (path->port_num != 1 || (needs_gid && (path->is_global == 0 || path->grh.sgid_index > 1))) {
    return refuse(EINVAL);
  }
  Ah& ah = create<Ah>(pd->context);
  ah.pd = pd;
  ah.path = *path;
  ++own<Pd>(pd).users;
  ++host_of(pd->context).usage.ahs;
  return &ah;
}

template <class T, class Public>
int destroy(Public* object) {
  const Lock lock(object->context);
  if (release_fails(__PRETTY_FUNCTION__)) return errno;
  if (!own<T>(object).release()) return errno = EBUSY;
  state_of(object->context).objects.take(object->handle);
  return 0;
}

}  // namespace

bool Pd::release() {
  if (users == 0) --host_of(context).usage.pds;
  return users == 0;
}

bool Ah::release() {
  --own<Pd>(pd).users;
  --host_of(context).usage.ahs;
  return true;
}

uint8_t* translate(ibv_pd* pd, const ibv_sge& range, unsigned access) {
  const Region* region = find_region(pd, range.lkey);
  if (region == nullptr || (region->access & access) != access) return nullptr;
  if (region->is_window && (access & remote_access) == 0) return nullptr;
  const uint64_t offset = range.addr - region->iova;
  if (offset > region->length || range.length > region->length - offset) return nullptr;
  return region->memory + offset;
}

// As on Soft-RoCE and mlx5, the window is known by the rkey that it has had so far.
bool bind_window(ibv_pd* pd, uint32_t old_key, uint32_t key, const ibv_mw_bind_info& target) {
  Region* region = find_region(pd, old_key);
  uint8_t* memory = translate(
      pd, {target.addr, static_cast<uint32_t>(target.length), target.mr->lkey}, IBV_ACCESS_MW_BIND);
  if (memory == nullptr || region == nullptr || !region->is_window || key >> 8 != old_key >> 8) {
    return false;
  }
  *region = {pd, memory, target.addr, target.length, target.mw_access_flags, key, true};
  return true;
}

bool invalidate(ibv_pd* pd, uint32_t key) {
  Region* region = find_region(pd, key);
  if (region == nullptr || !region->is_window) return false;
  region->access = 0;
  return true;
}

void add_memory_ops(Ops& ops) {
  const ibv_context_ops& slots = ops.slots.context.ops;
  ops.set(slots._compat_alloc_pd, alloc_pd);
  ops.set(slots._compat_dealloc_pd, destroy<Pd, ibv_pd>);
  ops.set(slots._compat_reg_mr, reg_mr);
  ops.set(slots._compat_reg_mr, reg_dmabuf_mr, -1);
  ops.set(slots._compat_rereg_mr, rereg_mr);
  ops.set(slots._compat_dereg_mr, destroy<Mr, ibv_mr>);
  ops.set(slots.alloc_mw, alloc_mw);
  ops.set(slots.dealloc_mw, destroy<Mw, ibv_mw>);
  ops.set(slots._compat_create_ah, create_ah);
  ops.set(slots._compat_destroy_ah, destroy<Ah, ibv_ah>);
}

}  // namespace sim
