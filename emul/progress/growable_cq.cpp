#include "emul/progress/growable_cq.h"

#include <sched.h>

#include <span>

namespace verbshim {
namespace {

constexpr std::chrono::milliseconds kDrainInterval{1};
// The sends under way may wait for a receive that this very thread has yet to post.
constexpr std::chrono::milliseconds kMaxWaitForRoom{50};

}  // namespace

GrowableCq::GrowableCq(DeviceContext& ctx, ibv_cq* first, ibv_cq& visible, int vector)
    : ctx_(ctx),
      first_(first),
      first_size_(first->cqe),
      visible_(visible),
      vector_(vector),
      backlog_(first->cqe + 1) {}

GrowableCq::~GrowableCq() {
  if (overcommitted_) Reactor::instance().remove(*this);
}

// Returns the device's result if that is an error.
int GrowableCq::drain(ibv_cq* cq) {
  std::array<ibv_wc, 32> batch;  // NOLINT(cppcoreguidelines-pro-type-member-init): an output.
  while (!backlog_.full()) {
    const std::span room(batch.data(), std::min(batch.size(), backlog_.reserve()));
    const int found = ctx_.device.ops.poll_cq(cq, static_cast<int>(room.size()), room.data());
    if (found <= 0) return found;
    backlog_.insert(backlog_.end(), room.begin(), room.begin() + found);
    if (cq == first_ && sends_under_way_ != 0) {
      const auto sends = std::ranges::count_if(room.first(found), [](const ibv_wc& wc) {
        return wc.status != IBV_WC_SUCCESS || (wc.opcode & IBV_WC_RECV) == 0;
      });
      sends_under_way_ = std::max(0, sends_under_way_ - static_cast<int>(sends));
    }
    if (static_cast<size_t>(found) < room.size()) break;
  }
  return 0;
}

int GrowableCq::drain_all() {
  int error = drain(first_);
  for (const Extension& extension : extensions_) error = std::min(error, drain(extension.get()));
  return error;
}

int GrowableCq::poll(int count, ibv_wc* wc) {
  if (count <= 0) return 0;
  const Guard guard(lock_);
  const int error = backlog_.size() < static_cast<size_t>(count) ? drain_all() : 0;
  return backlog_.empty() ? error : take_completions(backlog_, count, wc);
}

int GrowableCq::arm(bool solicited_only) {
  const Guard guard(lock_);
  const auto arm_one = [&](ibv_cq* cq) {
    return ctx_.device.ops.req_notify_cq(cq, solicited_only ? 1 : 0);
  };
  if (const int error = arm_one(first_)) return error;
  solicited_only_ = solicited_only;
  for (const Extension& extension : extensions_) {
    if (const int error = arm_one(extension.get())) return error;
  }
  return 0;
}

int GrowableCq::moderate(ibv_modify_cq_attr* attr) {
  const Guard guard(lock_);
  for (const Extension& extension : extensions_) {
    if (const int error = ctx_.device.ops.modify_cq(extension.get(), attr)) return error;
  }
  return ctx_.device.ops.modify_cq(first_, attr);
}

void GrowableCq::resize(int entries, size_t elsewhere) {
  if (entries < 1 || entries > ctx_.device.limits().max_cqe) fail(EINVAL);
  const Guard guard(lock_);
  if (entries < visible_.cqe) {
    drain_all();
    if (backlog_.size() + elsewhere > static_cast<size_t>(entries)) fail(EINVAL);
  }
  backlog_.set_capacity(std::max(backlog_.size(), static_cast<size_t>(entries) + 1));
  visible_.cqe = entries;
}

ibv_cq* GrowableCq::claim(uint64_t completions) {
  // The program can never ask for more than an extension of the largest size holds.
  const int largest = ctx_.device.limits().max_cqe;
  uint64_t size = 2 * std::max<uint64_t>(completions, visible_.cqe);
  for (Extension& extension : extensions_) {
    const int held = extension.get()->cqe;
    if (held >= largest || extension.committed + completions <= static_cast<uint64_t>(held)) {
      extension.committed += completions;
      return extension.get();
    }
    // A poll looks at every extension, so their sizes double.
    size = std::max<uint64_t>(size, 2 * uint64_t{static_cast<uint32_t>(held)});
  }
  std::list<Extension> fresh;
  Extension& extension = fresh.emplace_back(
      ctx_, visible_, static_cast<int>(std::min<uint64_t>(size, largest)), vector_);
  extension.committed = completions;
  const Guard guard(lock_);
  if (visible_.channel != nullptr) {
    check(ctx_.device.ops.req_notify_cq(extension.get(), solicited_only_ ? 1 : 0));
  }
  extensions_.splice(extensions_.end(), fresh);
  return extension.get();
}

void GrowableCq::release(const ibv_cq* extension, uint64_t completions) {
  std::ranges::find(extensions_, extension, &Extension::get)->committed -= completions;
}

void GrowableCq::set_overcommitted(bool overcommitted) {
  if (overcommitted == overcommitted_) return;
  Reactor& reactor = Reactor::instance();
  overcommitted ? reactor.add(*this) : reactor.remove(*this);
  overcommitted_ = overcommitted;
  if (overcommitted) reactor.wake(*this);
}

void GrowableCq::destroy_extensions() {
  for (; !extensions_.empty(); extensions_.pop_back()) extensions_.back().destroy();
}

void GrowableCq::make_room(bool signalled_send) {
  const Guard guard(lock_);
  drain(first_);
  if (!signalled_send) return;
  if (sends_under_way_ >= first_size_) {
    const Time deadline = Clock::now() + kMaxWaitForRoom;
    while (sends_under_way_ >= first_size_ && Clock::now() < deadline) {
      {
        const Unlocked unlocked(lock_);
        sched_yield();
      }
      drain(first_);
    }
    if (sends_under_way_ >= first_size_) sends_under_way_ = 0;
  }
  ++sends_under_way_;
}

Time GrowableCq::on_wake(Time now) {
  const Guard guard(lock_);
  drain(first_);
  return now + kDrainInterval;
}

}  // namespace verbshim
