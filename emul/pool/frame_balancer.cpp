#include "emul/pool/frame_balancer.h"

namespace verbshim {
namespace {

constexpr auto kReviewInterval = 500ms;
constexpr auto kSlabCheckInterval = 50ms;

}  // namespace

void FrameBalancer::run(Time now) {
  balance_depths(now);
  watch_slabs(now);
}

void FrameBalancer::change_depth(Connection& connection, uint8_t depth) {
  connection.is_changing_depth = true;
  cache_.post(connection.key, [this, depth](Connection& changed) {
    try {
      const Device::Probing quietly;
      cache_.frames.set_depth(changed, depth);
    } catch (const std::system_error&) {
      return;  // It goes on as it is, and is not asked again.
    }
    changed.is_changing_depth = false;
    if (!changed.is_open()) return;
    if (changed.ring.frames_posted() > depth) transport_.scheduler.ping(changed);
    // A direct one posts its receives as it needs them.
    if (!changed.direct && !changed.ring.fill(depth)) changed.fail("the device refused a receive");
    transport_.scheduler.ready.push_back(changed);
    transport_.transmit();
  });
}

void FrameBalancer::balance_depths(Time now) {
  constexpr int kStep = wire::kMaxDepth - wire::kMinDepth;
  const auto may_change = [](const Connection& connection) {
    return connection.is_open() && !connection.is_closing() && !connection.is_changing_depth;
  };
  int64_t spare = cache_.frames.spare_depth();
  bool is_short = spare < 0;
  for (Connection& connection : cache_.all()) {
    if (connection.is_changing_depth && connection.ring.depth() == wire::kMinDepth) spare -= kStep;
    // Those that are left on a worn-out SRQ move to a new one.
    if (connection.is_open() && connection.ring.srq() != nullptr &&
        connection.ring.srq()->is_worn_out())
      transport_.scheduler.close(connection);
  }
  for (Connection& connection : cache_.all()) {
    if (!may_change(connection) || !connection.had_burst ||
        connection.ring.depth() != wire::kMinDepth)
      continue;
    if (spare < kStep) {
      is_short = true;
    } else {
      spare -= kStep;
      change_depth(connection, wire::kMaxDepth);
    }
  }
  if (!is_short) return;
  if (now < next_review_) return transport_.housekeeping.schedule(next_review_);
  next_review_ = now + kReviewInterval;
  transport_.housekeeping.schedule(next_review_);
  for (Connection& connection : cache_.all()) {
    const bool had_burst = std::exchange(connection.had_burst, false);
    if (may_change(connection) && connection.ring.depth() == wire::kMaxDepth &&
        (!had_burst || spare < 0)) {
      spare += kStep;
      change_depth(connection, wire::kMinDepth);
    }
  }
}

// Frames come back within a round trip, unless their peers are out of reach.
void FrameBalancer::watch_slabs(Time now) {
  TxScheduler& scheduler = transport_.scheduler;
  if (!scheduler.lacks_frames) return;
  if (now < next_slab_check_) return transport_.housekeeping.schedule(next_slab_check_);
  scheduler.lacks_frames = false;
  for (Connection& connection : cache_.all()) {
    const bool waits = List<FrameChannel, AwaitsFrame>::holds(connection);
    const uint16_t sent = connection.ring.frames_sent();
    const auto before =
        std::exchange(connection.waited_at_frame, waits ? std::optional(sent) : std::nullopt);
    if (!waits) continue;
    scheduler.lacks_frames = true;
    FrameSlab& slab = *connection.ring.slab();
    if (before == sent && &slab.waiting.front() == &connection && slab.free() == 0) {
      cache_.post(connection.key, [this](Connection& starved) {
        try {
          const Device::Probing quietly;
          cache_.frames.add_send_frames(starved);
        } catch (const std::system_error&) {
          // The frames come back when their connections break.
        }
        transport_.scheduler.offer_frames(*starved.ring.slab());
        transport_.transmit();
      });
    }
    scheduler.offer_frames(slab);
  }
  next_slab_check_ = now + kSlabCheckInterval;
  if (scheduler.lacks_frames) transport_.housekeeping.schedule(next_slab_check_);
}

}  // namespace verbshim
