#include "hooks/cq_table.h"

namespace verbshim {

// A vendor's own verbs make CQs that no hook sees.
CqTable::Entry& CqTable::entry_of(ibv_cq* cq) {
  if (cq == nullptr || cq->context != ctx_.device.context()) fail(EINVAL);
  Entry& entry = entries_[cq];
  if (entry.real == nullptr) {
    entry.real = cq;
    entry.real_size = cq->cqe;
  }
  return entry;
}

void CqTable::note(ibv_cq* cq, const CqOrigin& origin) {
  const Guard guard(lock_);
  Entry& entry = entries_[cq];
  entry.real = cq;
  entry.real_size = cq->cqe;
  entry.origin = origin;
}

ibv_cq* CqTable::make_proxy(int entries, ibv_comp_channel* channel, int vector) {
  auto proxy = std::make_unique<CqProxy>(ctx_, entries, channel, vector);
  const Guard guard(lock_);
  Entry& entry = entries_[&proxy->cq];
  entry.real = proxy->real;
  entry.real_size = proxy->real->cqe;
  entry.origin.vector = vector;
  entry.proxy = std::move(proxy);
  return &entry.proxy->cq;
}

ShadowCq& CqTable::shadow(ibv_cq* cq) {
  const Guard guard(lock_);
  return shadow_of(cq, entry_of(cq));
}

ShadowCq& CqTable::shadow_of(ibv_cq* cq, Entry& entry) {
  if (entry.shadow) return *entry.shadow;
  const uint32_t handle = entry.real->handle;
  if (handle >= kFirstSlots && handle >= size_) {
    Slots grown(std::bit_ceil(size_t{handle} + 64));
    for (uint32_t i = 0; i < size_; ++i) grown[i] = slots_.load()[i].load();
    Slots& current = generations_.emplace_back(std::move(grown));
    slots_ = current.data();
    size_ = static_cast<uint32_t>(current.size());
  }
  auto fresh = std::make_unique<ShadowCq>(ctx_, entry.real, *cq);
  if (entry.origin.extended) {
    fresh->extended = std::make_unique<ExtendedPoller>(*fresh, *reinterpret_cast<ibv_cq_ex*>(cq));
  }
  // This moves the notifier, whose thread may not touch such a CQ, to an extension.
  if (entry.origin.may_skip_locks) fresh->make_growable(entry.origin.vector);
  entry.shadow = std::move(fresh);
  update_pressure(cq, entry);
  slot(handle) = entry.shadow.get();
  if (entry.shadow->extended) entry.shadow->extended->take_over();
  if (entry.proxy) entry.proxy->poll = cq->context->ops.poll_cq;
  return *entry.shadow;
}

// Returns whether the real CQ may get more completions than it holds, though the program is right.
bool CqTable::update_pressure(const ibv_cq* cq, Entry& entry) {
  if (!entry.shadow) return false;
  GrowableCq* growable = entry.shadow->growable();
  entry.shadow->set_tight(growable == nullptr && cq->channel != nullptr &&
                          entry.committed + CqNotifier::kMaxLateEntries > entry.real_size);
  if (growable == nullptr) return false;
  const bool overcommitted = std::min<uint64_t>(entry.committed, cq->cqe) > entry.real_size;
  growable->set_overcommitted(overcommitted && !entry.origin.may_skip_locks);
  return overcommitted;
}

CqTable::Claim::Claim(CqTable& table, ibv_cq* cq, uint64_t completions, bool needs_locks)
    : table_(table), cq_(cq), completions_(completions) {
  const Guard guard(table.lock_);
  Entry& entry = table.entry_of(cq);
  needs_locks = needs_locks && entry.origin.may_skip_locks;
  if (needs_locks) table.shadow_of(cq, entry);
  GrowableCq* growable = entry.shadow ? entry.shadow->growable() : nullptr;
  if (growable != nullptr && (needs_locks || entry.committed + completions > entry.real_size)) {
    real_ = growable->claim(completions);
  } else {
    real_ = entry.real;
    entry.committed += completions;
    update_pressure(cq, entry);
  }
  ++entry.claims;
}

CqTable::Claim::~Claim() {
  const Guard guard(table_.lock_);
  const auto found = table_.entries_.find(cq_);
  if (found == table_.entries_.end()) return;
  Entry& entry = found->second;
  --entry.claims;
  if (real_ != entry.real) {
    entry.shadow->growable()->release(real_, completions_);
    return;
  }
  entry.committed -= completions_;
  try {
    update_pressure(cq_, entry);
  } catch (const std::exception&) {
    // Only starting the thread can fail, and the resize that needed it has said so.
  }
}

int CqTable::resize_by_device(ibv_cq* cq, int entries) try {
  const Guard guard(lock_);
  Entry& entry = entry_of(cq);
  if (!entry.shadow) {
    check(ctx_.device.ops.resize_cq(entry.real, entries));
    cq->cqe = entry.real->cqe;
  } else if (entry.shadow->growable() == nullptr) {
    entry.shadow->resize(entries);
  } else {
    return EOPNOTSUPP;
  }
  entry.real_size = entry.real->cqe;
  update_pressure(cq, entry);
  return 0;
} catch (const std::exception& error) {
  return errno_of(error);
}

bool CqTable::resize_in_software(ibv_cq* cq, int entries) {
  const Guard guard(lock_);
  Entry& entry = entry_of(cq);
  if (entry.origin.has_device_fields) fail(EOPNOTSUPP);
  ShadowCq& shadow = shadow_of(cq, entry);
  shadow.make_growable(entry.origin.vector);
  shadow.resize(entries);
  return update_pressure(cq, entry);
}

void CqTable::destroy(ibv_cq* cq) {
  std::unique_lock guard(lock_);
  const Entry& known = entry_of(cq);
  if (known.shadow && (known.claims != 0 || known.shadow->in_use())) fail(EBUSY);
  // Unlisted first: once the vendor is done, another thread's new CQ may get the handle or address.
  auto node = entries_.extract(cq);
  Entry& entry = node.mapped();
  const uint32_t handle = entry.real->handle;
  if (entry.shadow) slot(handle) = nullptr;
  guard.unlock();
  try {
    if (entry.shadow) {
      entry.shadow->notifier().disconnect();
      if (GrowableCq* growable = entry.shadow->growable()) growable->destroy_extensions();
    }
    if (entry.proxy) entry.proxy->backing->destroy();
    if (entry.shadow || entry.proxy) ctx_.events->retire(*cq);
    if (!entry.proxy) check(ctx_.device.ops.destroy_cq(cq));
  } catch (const std::exception&) {
    guard.lock();
    if (entry.shadow) slot(handle) = entry.shadow.get();
    entries_.insert(std::move(node));
    throw;
  }
}

}  // namespace verbshim
