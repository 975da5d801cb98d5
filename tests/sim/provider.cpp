// Lists the devices, and opens and closes them as a vendor's provider does.

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "tests/sim/objects.h"

// libibverbs' entry points for providers, which have no installed header.
extern "C" {
void* _verbs_init_and_alloc_context(ibv_device* device, int command_fd, size_t size,
                                    size_t offset_of_context, uint32_t driver_id);
void verbs_set_ops(verbs_context* context, const void* table);
void verbs_uninit_context(verbs_context* context);
}

namespace sim {
namespace {

struct ContextBlock {
  Context* state;
  verbs_context verbs;
};

ContextBlock* block_of(ibv_context* context) {
  return reinterpret_cast<ContextBlock*>(reinterpret_cast<char*>(context) -
                                         offsetof(ContextBlock, verbs.context));
}

Ops empty_ops() {
  Ops ops{};
  std::array<uintptr_t, 256> numbers{};
  for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = i + 1;
  std::array<void*, 512> private_part{};
  ops.slots.priv = reinterpret_cast<verbs_ex_private*>(private_part.data());
  // Not through the import, so that the plugin sees only what a real vendor would show it.
  reinterpret_cast<decltype(&verbs_set_ops)>(dlsym(RTLD_DEFAULT, "verbs_set_ops"))(&ops.slots,
                                                                                   numbers.data());
  ops.slots.priv = nullptr;
  return ops;
}

// The kernel releases whatever a closed context still holds.
void release_objects(ibv_context* context) {
  const Lock lock(context);
  std::erase(host_of(context).contexts, block_of(context));
  Handles<Object>& objects = state_of(context).objects;
  for (bool released = true; std::exchange(released, false);) {
    for (uint32_t handle = 0; handle < objects.end(); ++handle) {
      if (objects.find(handle) == nullptr || !objects.find(handle)->release()) continue;
      objects.take(handle);
      ++host_of(context).usage.abandoned;
      released = true;
    }
  }
}

void free_context(ibv_context* context) {
  ContextBlock* block = block_of(context);
  release_objects(context);
  verbs_uninit_context(&block->verbs);
  delete block->state;
  std::free(block);
}

void async_event(ibv_context* context, ibv_async_event* event) {
  const Lock lock(context);
  ++network().totals.async_event_op_calls;
  if (event->event_type == IBV_EVENT_QP_FATAL || event->event_type == IBV_EVENT_QP_ACCESS_ERR ||
      event->event_type == IBV_EVENT_QP_LAST_WQE_REACHED) {
    if (event->element.qp->srq != nullptr) die("async_event was given an emulated queue pair");
  }
}

verbs_context* alloc_context(ibv_device* device, int command_fd, void* /*private_data*/) {
  Ops ops = empty_ops();
  Ops later_ops = ops;
  {
    const Lock lock;
    if (fails("open_device")) return nullptr;
    for (auto add :
         {add_memory_ops, add_cq_ops, add_qp_ops, add_posting_ops, add_query_ops, add_srq_ops}) {
      add(ops);
    }
  }
  ops.set(ops.slots.free_dm, free_context, -1);
  later_ops.set(ops.slots.context.ops._compat_async_event, async_event);

  auto* block = static_cast<ContextBlock*>(_verbs_init_and_alloc_context(
      device, command_fd, sizeof(ContextBlock), offsetof(ContextBlock, verbs), 0));
  if (block == nullptr) return nullptr;
  block->state = new Context;
  {
    const Lock lock;
    static_cast<Host*>(device)->contexts.push_back(block);
  }
  block->verbs.context.num_comp_vectors = 1;
  block->verbs.context.async_fd = block->state->async_events.open();
  if (block->verbs.context.async_fd < 0) {
    free_context(&block->verbs.context);
    return refuse(EMFILE);
  }
  verbs_set_ops(&block->verbs, ops.table.data());
  if (network().personality.has_async_event_op) {
    verbs_set_ops(&block->verbs, later_ops.table.data());
  }
  return &block->verbs;
}

// The part of libibverbs' driver description that it reads to open a device.
struct Driver {
  const char* name;
  std::array<uint32_t, 2> kernel_abi_range;
  std::array<void*, 3> matching;
  decltype(&alloc_context) open;
  std::array<void*, 3> unused;
};
constexpr Driver driver{"sim", {}, {}, alloc_context, {}};

[[gnu::constructor]] void configure_from_environment() {
  const char* devices = std::getenv("SIM_DEVICES");
  const char* name = std::getenv("SIM_PERSONALITY");
  std::vector<Personality> known(personalities.begin(), personalities.end());
  known.insert(known.end(), {with_srq, infiniband});
  const auto personality = std::ranges::find_if(known, [name](const Personality& each) {
    return name == nullptr || std::strcmp(each.name, name) == 0;
  });
  if (personality == known.end()) die("SIM_PERSONALITY names no personality");
  reset(devices != nullptr ? static_cast<int>(std::strtol(devices, nullptr, 10)) : 2, *personality);
}

}  // namespace

Context& state_of(ibv_context* context) { return *block_of(context)->state; }

SIM_EXPORT ibv_device** ibv_get_device_list(int* num_devices) {
  const Lock lock;
  const int count = network().offered;
  auto* list = new ibv_device*[count + 1]();
  for (int i = 0; i < count; ++i) {
    Host* host = network().hosts[i];
    if (host->driver == nullptr) host->driver = &driver;
    list[i] = host;
  }
  if (num_devices != nullptr) *num_devices = count;
  return list;
}

SIM_EXPORT void ibv_free_device_list(ibv_device** list) { delete[] list; }

}  // namespace sim
