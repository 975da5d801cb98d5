#include "emul/pool/frame_supply.h"

namespace verbshim {
namespace {

// Frames for sending, beside the slots. Connections take turns at them.
constexpr uint32_t kSendFramesEach = 11;
constexpr uint32_t kMaxSendFrames = 48;
// However many connections there are, one of them can have its full depth.
constexpr int64_t kMinSpareDepth = wire::kMaxDepth;
constexpr uint64_t kShareOfLockedMemory = 4;

}  // namespace

FrameSupply::FrameSupply(Engine& engine, ConnectionManager& manager)
    : ctx_(engine.ctx()),
      pinned_bytes_(engine.counters().pinned_bytes),
      manager_(manager),
      depth_budget_(static_cast<int64_t>(std::min<uint64_t>(
          FrameSrq::kMaxFrames, lockable_bytes() / kShareOfLockedMemory / wire::kFrameBytes))) {}

size_t FrameSupply::Domain::wanted() const {
  return held + std::min(connections * kSendFramesEach, kMaxSendFrames) + extra_sends;
}

int64_t FrameSupply::spare_depth() const {
  return std::max(depth_budget_, connections_ * wire::kMinDepth + kMinSpareDepth) - total_depth_;
}

// Leaves the slab with `frames` free ones, which the caller takes before it lets go of the lock.
void FrameSupply::pin(ibv_pd* pd, uint32_t frames) {
  Domain& domain = domains_.at(pd);
  FrameSlab& slab = domain.slab;
  while (slab.size() < domain.wanted() + frames || slab.free() < frames) {
    FrameSlab::Chunks chunk;
    manager_.unlocked([&] { chunk.emplace_back(*domain.device, pd, FrameSlab::kChunkBytes); });
    slab.add(chunk);
    pinned_bytes_.add(FrameSlab::kChunkBytes);
  }
}

// Returns null if the connection must do without an SRQ. On iWARP an empty one would be fatal.
FrameSupply::Shared* FrameSupply::join_srq(ibv_pd* pd) {
  if (ctx_.device.is_iwarp() || !ctx_.capabilities.reports_srq()) return nullptr;
  const auto has_one = [this] { return !srqs_.empty() && !srqs_.back().srq.is_worn_out(); };
  if (!has_one()) {
    Owned<ibv_srq> made = manager_.unlocked([&]() -> Owned<ibv_srq> {
      try {
        return ctx_.device.create_hidden_srq(pd, FrameSrq::kMaxFrames);
      } catch (const std::system_error&) {
        return {};
      }
    });
    if (!made) return nullptr;
    srqs_.emplace_back(ctx_.device, std::move(made));
  }
  ++srqs_.back().connections;
  return &srqs_.back();
}

// Up to its size the SRQ has a frame for each credit. Past that a peer may have to retry.
void FrameSupply::stock(ibv_pd* pd, Shared& shared) {
  const auto missing = [&] {
    return shared.srq.frames().size() <
           std::clamp<uint32_t>(shared.credits, wire::kMaxDepth, FrameSrq::kMaxFrames);
  };
  for (Domain& domain = domains_.at(pd); missing(); ++domain.held) {
    pin(pd, 1);
    if (!missing()) return;
    shared.srq.add(domain.slab.take());
  }
}

FrameSupply::Shared* FrameSupply::shared_of(const Connection& connection) {
  const auto found =
      std::ranges::find(srqs_, connection.ring.srq(), [](const Shared& each) { return &each.srq; });
  return found != srqs_.end() ? &*found : nullptr;
}

void FrameSupply::attach(Connection& connection, ibv_pd* pd) {
  Domain& domain = domains_[pd];
  if (domain.connections++ == 0) domain.device = &connection.ring.device();
  Shared* shared = nullptr;
  try {
    if (!connection.direct && connection.path.rail == 0) shared = join_srq(pd);
    if (shared != nullptr) {
      shared->credits += wire::kMinDepth;
      stock(pd, *shared);
    }
    pin(pd, FrameRing::frames_needed(shared != nullptr));
  } catch (const std::exception&) {
    if (shared != nullptr) shared->credits -= wire::kMinDepth;
    leave(pd, shared);
    throw;
  }
  connection.pd = pd;
  connection.ring.attach(domain.slab, shared != nullptr ? &shared->srq : nullptr);
  domain.held += FrameRing::frames_needed(shared != nullptr);
  ++connections_;
  total_depth_ += wire::kMinDepth;
}

void FrameSupply::set_depth(Connection& connection, uint8_t depth) {
  const int change = depth - connection.ring.depth();
  Shared* const shared = shared_of(connection);
  if (shared == nullptr && change > 0) pin(connection.pd, change);
  (shared != nullptr ? shared->credits : domains_.at(connection.pd).held) += change;
  total_depth_ += change;
  connection.ring.set_depth(depth);
  if (shared != nullptr && change > 0) stock(connection.pd, *shared);
}

void FrameSupply::add_send_frames(const Connection& connection) {
  Domain& domain = domains_.at(connection.pd);
  if (domain.slab.free() != 0) return;
  pin(connection.pd, 1);
  domain.extra_sends += FrameSlab::kChunkFrames;
}

void FrameSupply::detach(Connection& connection) {
  FrameRing& ring = connection.ring;
  Domain& domain = domains_.at(connection.pd);
  Shared* const shared = shared_of(connection);
  if (shared != nullptr) shared->credits -= ring.depth();
  domain.held -= shared != nullptr ? 1 : 1 + ring.depth();
  domain.extra_sends -= std::min(domain.extra_sends, FrameSlab::kChunkFrames);
  --connections_;
  total_depth_ -= ring.depth();
  List<FrameChannel, AwaitsFrame>::remove(connection);
  ring.detach();
  leave(connection.pd, shared);
}

void FrameSupply::leave(ibv_pd* pd, Shared* shared) {
  Domain& domain = domains_.at(pd);
  if (shared != nullptr && --shared->connections == 0) {
    std::list<Shared> unused;
    unused.splice(unused.end(), srqs_,
                  std::ranges::find_if(srqs_, [&](const Shared& each) { return &each == shared; }));
    manager_.unlocked([srq = shared->srq.release()]() mutable { srq.reset(); });
    for (const Frame& frame : shared->srq.frames()) domain.slab.give_back(frame);
    domain.held -= shared->srq.frames().size();
  }
  // A connection that ends is often replaced at once, so some frames are kept for the next.
  const bool is_last = --domain.connections == 0;
  FrameSlab::Chunks unused =
      domain.slab.trim(is_last ? 0 : domain.wanted() + FrameSlab::kChunkFrames / 2);
  if (is_last) domains_.erase(pd);
  pinned_bytes_.subtract(unused.size() * FrameSlab::kChunkBytes);
  if (!unused.empty()) manager_.unlocked([&] { unused.clear(); });
}

}  // namespace verbshim
