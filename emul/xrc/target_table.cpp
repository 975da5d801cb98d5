#include "emul/xrc/target_table.h"

#include <sys/mman.h>

#include <cstring>

#include "common/random.h"
#include "emul/qp/qp_states.h"
#include "emul/xrc/domain_locator.h"

namespace verbshim {
namespace {

using Words = std::array<uint64_t, std::tuple_size_v<decltype(TargetTable::Slot::attr)>>;

static_assert(sizeof(TargetTable::Slot) == 256, "other releases map the same table");
static_assert(sizeof(ibv_qp_attr) <= sizeof(Words));
static_assert(std::atomic<TargetState>::is_always_lock_free);

constexpr uint32_t kNumbers = kFirstXrcSender - kFirstXrcTarget;
// No member can make the others' mappings fault.
constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

}  // namespace

void TargetTable::Unmap::operator()(Slot* slots) const { munmap(slots, kSlots * sizeof(Slot)); }

Descriptor TargetTable::create_memory() {
  Descriptor memory(memfd_create("verbshim-xrc-domain", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  check(ftruncate(memory.get(), kSlots * sizeof(Slot)));
  check(fcntl(memory.get(), F_ADD_SEALS, kSeals));
  return memory;
}

// Numbers start at random, since the kernel's connection manager rejects one that it saw just now.
TargetTable::TargetTable(int memory)
    : locks_(reopen(memory, O_RDWR)), next_(static_cast<uint32_t>(random_id() % kNumbers)) {
  struct stat file {};
  check(fstat(memory, &file));
  const int seals = fcntl(memory, F_GET_SEALS);
  if (file.st_size != kSlots * sizeof(Slot) || seals < 0 || (seals & kSeals) != kSeals)
    fail(EPROTO);
  void* mapped =
      mmap(nullptr, kSlots * sizeof(Slot), PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
  if (mapped == MAP_FAILED) fail(errno);
  slots_.reset(static_cast<Slot*>(mapped));
}

bool TargetTable::try_lock(short type, uint32_t number) {
  flock range{
      .l_type = type, .l_whence = SEEK_SET, .l_start = number % kSlots, .l_len = 1, .l_pid = 0};
  return fcntl(locks_.get(), F_OFD_SETLK, &range) == 0;
}

bool TargetTable::is_alive(uint32_t number) const {
  flock range{
      .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = number % kSlots, .l_len = 1, .l_pid = 0};
  return is_held_here(number) ||
         (fcntl(locks_.get(), F_OFD_GETLK, &range) == 0 && range.l_type != F_UNLCK);
}

uint32_t TargetTable::create() {
  for (uint32_t tries = 0; tries < kSlots; ++tries) {
    const uint32_t number = kFirstXrcTarget + next_++ % kNumbers;
    if (is_held_here(number) || !try_lock(F_WRLCK, number)) continue;
    store_attributes(number, {});
    slot(number).state = TargetState{number, 0, IBV_QPS_RESET, 0, 0};
    ++slot(number).changes;
    if (!try_lock(F_RDLCK, number)) fail(errno);
    held_[number % kSlots] = 1;
    return number;
  }
  fail(ENOMEM);
}

void TargetTable::open(uint32_t number) {
  const bool held = is_held_here(number);
  if (!held && !try_lock(F_RDLCK, number)) fail(EINVAL);
  const TargetState state = slot(number).state;
  if (state.number != number || state.state == TargetState::kDestroyed || !is_alive(number)) {
    if (!held) try_lock(F_UNLCK, number);
    fail(EINVAL);
  }
  ++held_[number % kSlots];
}

void TargetTable::release(uint32_t number) {
  const auto found = held_.find(number % kSlots);
  if (--found->second != 0) return;
  held_.erase(found);
  // Of two that leave at once, one at least then gets the exclusive lock.
  if (!try_lock(F_UNLCK, number) || !try_lock(F_WRLCK, number)) return;
  slot(number).state = TargetState{number, 0, TargetState::kDestroyed, 0, 0};
  ++slot(number).changes;
  try_lock(F_UNLCK, number);
}

ibv_qp_attr TargetTable::attributes(uint32_t number) const {
  Words words{};
  for (size_t i = 0; i < words.size(); ++i) words[i] = slot(number).attr[i];
  ibv_qp_attr attr{};
  memcpy(&attr, words.data(), sizeof(attr));
  const TargetState state = slot(number).state;
  attr.qp_state = attr.cur_qp_state =
      state.state <= IBV_QPS_ERR ? static_cast<ibv_qp_state>(state.state) : IBV_QPS_ERR;
  return attr;
}

void TargetTable::store_attributes(uint32_t number, const ibv_qp_attr& attr) {
  Words words{};
  memcpy(words.data(), &attr, sizeof(attr));
  for (size_t i = 0; i < words.size(); ++i) slot(number).attr[i] = words[i];
}

void TargetTable::modify(uint32_t number, uint8_t port_count, const ibv_qp_attr& attr, int mask) {
  Slot& target = slot(number);
  TargetState before = target.state;
  ibv_qp_attr next{};
  do {
    next = attributes(number);
    apply_modification(IBV_QPT_XRC_RECV, port_count, next, attr, mask);
    if (next.qp_state == IBV_QPS_ERR) return fail_target(number, IBV_EVENT_QP_LAST_WQE_REACHED);
  } while (!target.state.compare_exchange_strong(
      before, {number, next.dest_qp_num, next.qp_state, next.qp_access_flags & kRemoteAccess,
               next.min_rnr_timer}));
  ++target.changes;
  store_attributes(number, next);
}

void TargetTable::fail_target(uint32_t number, ibv_event_type cause) {
  Slot& target = slot(number);
  TargetState state = target.state;
  TargetState failed{};
  do {
    if (state.number != number || state.state >= IBV_QPS_ERR) return;
    failed = state;
    failed.state = IBV_QPS_ERR;
  } while (!target.state.compare_exchange_strong(state, failed));
  ++target.changes;
  target.cause = cause;
  ++target.failures;
}

}  // namespace verbshim
