#include "hooks/cq_table.h"

#include <bit>

namespace verbshim {

void CqTable::note_extended(ibv_cq_ex* cq) {
  const Guard guard(lock_);
  extended_.insert(ibv_cq_ex_to_cq(cq));
}

ShadowCq& CqTable::shadow(ibv_cq* cq) {
  if (cq == nullptr || cq->context != host_.device.context()) fail(EINVAL);
  const Guard guard(lock_);
  if (const auto found = shadows_.find(cq); found != shadows_.end()) return *found->second;

  if (cq->handle >= first_slots_.size() && cq->handle >= size_) {
    Slots grown(std::bit_ceil(size_t{cq->handle} + 64));
    for (uint32_t i = 0; i < size_; ++i) grown[i] = slots_.load()[i].load();
    Slots& current = generations_.emplace_back(std::move(grown));
    slots_ = current.data();
    size_ = static_cast<uint32_t>(current.size());
  }
  auto fresh = std::make_unique<ShadowCq>(host_, cq);
  if (extended_.contains(cq)) {
    fresh->extended = std::make_unique<ExtendedPoller>(*fresh, *reinterpret_cast<ibv_cq_ex*>(cq));
  }
  ShadowCq& shadow = *(shadows_[cq] = std::move(fresh));
  slot(cq->handle) = &shadow;
  if (shadow.extended) shadow.extended->take_over();
  return shadow;
}

void CqTable::destroy(ibv_cq* cq) {
  const uint32_t handle = cq->handle;
  ShadowCq* shadow = find(handle);
  if (shadow != nullptr) {
    if (shadow->in_use()) fail(EBUSY);
    shadow->notifier().disconnect();
    host_.events->retire(*cq);
  }
  // Unlisted first: once the vendor is done, another thread's new CQ may get the handle or address.
  std::unique_lock guard(lock_);
  auto shadow_node = shadows_.extract(cq);
  auto extended_node = extended_.extract(cq);
  if (shadow != nullptr) slot(handle) = nullptr;
  guard.unlock();
  const int error = host_.device.ops.destroy_cq(cq);
  if (error == 0) return;
  guard.lock();
  shadows_.insert(std::move(shadow_node));
  extended_.insert(std::move(extended_node));
  if (shadow != nullptr) slot(handle) = shadow;
  fail(errno_of(error));
}

}  // namespace verbshim
