#include "emul/progress/backing_cq.h"

namespace verbshim {
namespace {

thread_local bool event_was_forwarded = false;
// Until it is set, reading an event takes no lock.
std::atomic<bool> any_backing_cq{false};

// Those with a channel, by address. process_lock() guards it. It is never destroyed, since verbs
// may be called during exit.
std::unordered_map<uint64_t, BackingCq*>& backing_cqs() {
  static auto& all = *new std::unordered_map<uint64_t, BackingCq*>;
  return all;
}

}  // namespace

BackingCq::BackingCq(DeviceContext& ctx, ibv_cq& visible, int entries, int vector)
    : ctx_(ctx),
      visible_(visible),
      cq_(ctx.device.create_backing_cq(visible, entries, vector)),
      address_(cq_.get()) {
  ctx.events->add_proxy(address_, &visible);
  if (visible.channel == nullptr) return;
  const Guard guard(process_lock());
  backing_cqs()[reinterpret_cast<uintptr_t>(address_)] = this;
  any_backing_cq = true;
}

BackingCq::~BackingCq() {
  cq_.reset();
  unlist();
}

void BackingCq::unlist() {
  ctx_.events->remove_proxy(address_, &visible_);
  if (visible_.channel == nullptr) return;
  const Guard guard(process_lock());
  const auto found = backing_cqs().find(reinterpret_cast<uintptr_t>(address_));
  if (found != backing_cqs().end() && found->second == this) backing_cqs().erase(found);
}

void BackingCq::destroy() {
  destroy_or_keep(cq_);
  unlist();
  pthread_mutex_lock(&visible_.mutex);
  while (visible_.comp_events_completed < forwarded_)
    pthread_cond_wait(&visible_.cond, &visible_.mutex);
  // If the program's CQ is real too, the vendor compares what is left with the kernel's count.
  visible_.comp_events_completed -= std::exchange(forwarded_, 0);
  pthread_mutex_unlock(&visible_.mutex);
}

void BackingCq::forward(uint64_t& cq_address) {
  if (!any_backing_cq.load(std::memory_order_relaxed)) return;
  event_was_forwarded = false;
  std::unique_lock guard(process_lock());
  const auto found = backing_cqs().find(cq_address);
  if (found == backing_cqs().end()) return;
  BackingCq& backing = *found->second;
  // The address of a CQ that has just been destroyed may be another's by now.
  if (backing.address_->cq_context != &backing.visible_) return;
  ++backing.forwarded_;
  guard.unlock();
  cq_address = reinterpret_cast<uintptr_t>(&backing.visible_);
  event_was_forwarded = true;
  backing.ctx_.device.ops.cq_event(backing.address_);
  ibv_ack_cq_events(backing.address_, 1);
}

bool BackingCq::last_event_was_forwarded() { return event_was_forwarded; }

}  // namespace verbshim
