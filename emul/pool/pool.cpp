// The pool as an engine: its life, its completions, and its turn on the background thread.
#include "emul/pool/pool.h"

#include <algorithm>
#include <numeric>

#include "emul/random.h"

namespace verbshim {
namespace {

constexpr int kMostCmEventsInATurn = 64;
constexpr uint32_t kFirstLaneConnections = 64;

// Frames are pinned, and a full pool must leave the program half of what it may lock.
uint8_t frames_per_connection(const Options& options) {
  const uint64_t affordable =
      lockable_bytes() / 2 / options.pool_size / (uint64_t{2} * wire::kFrameBytes);
  return static_cast<uint8_t>(
      std::bit_floor(std::clamp<uint64_t>(affordable, wire::kLeastDepth, wire::kMostDepth)));
}

}  // namespace

Pool::Pool(Host& host)
    : Engine(host),
      id_(random_id()),
      depth_(frames_per_connection(host.options)),
      random_(static_cast<uint32_t>(id_)),
      next_flow_id_(random_id()) {}

Pool::~Pool() {
  delist();
  if (quota_) quota_->leave(*this);
  if (cm_) {
    reactor_->unwatch(cm_->fd());
    const Guard guard(lock());
    listeners_.reset();
    take_apart_if([](const Connection&) { return true; });
  }
  stop();
}

void Pool::open() {
  start();
  enlist();
  const Guard guard(lock());
  if (listeners_) return;
  if (!quota_) quota_ = Quota::join(host_.device.name(), *this);
  if (!pd_) pd_ = host_.device.alloc_pd();
  if (lanes_.empty()) {
    free_plain_sends_.resize(kMostPlainSends);
    std::iota(free_plain_sends_.begin(), free_plain_sends_.end(), 0);
    const uint32_t entries = kMostPlainSends + Connection::kMostOperations +
                             (std::min(host_.options.pool_size, kFirstLaneConnections) + 1) *
                                 (2 * depth_ + wire::kMostOffers);
    const int size = std::min(static_cast<int>(entries), host_.device.limits().max_cqe);
    add_lane(create_lane(size), size);
    lanes_.front().room -= kMostPlainSends;
    plain_cq_ = lanes_.front().cq.get();
  }
  CmChannel channel;
  reactor_->watch(*this, channel.fd());
  listeners_.emplace(host_.device, cm_.emplace(std::move(channel)));
}

// Lends the pool a poller's array while `take` runs, and then sends and completes what is due.
template <typename Take>
void Pool::take_turn(Harvest& harvest, Take take) {
  struct Lending {
    Pool& pool;
    ~Lending() { pool.harvest_ = &pool.nobody_; }
  } const lending{*this};
  harvest_ = &harvest;
  take();

  // With no program in a poll, no reply is about to be posted.
  const bool waited = harvest.cq == nullptr || (!postponed_.empty() && --polls_left_ <= 0);
  if (waited) [[unlikely]] {
    while (!postponed_.empty()) busy_.push_back(postponed_.pop_front());
  }
  if (!busy_.empty() || !unsettled_.empty() || !plain_ready_.empty()) transmit_now(waited);
  review_chores();
}

void Pool::absorb(int count, Harvest& harvest) {
  take_turn(harvest, [&] {
    const auto may_stop = [this] { return !draining_; };
    walk_lanes(count, may_stop, [this](int batch) {
      for (int i = 0; i < batch; ++i) dispatch(gate_.batch[i]);
    });
  });
}

int Pool::finish_poll(CompletionQueue& cq, int work, int count, ibv_wc* wc) {
  if (!has_more_lanes_) [[likely]] {
    if (work - gate_.chores == 1) return finish_lone(cq, count, wc);
    if (work == Gate::kChores && polls_left_ > 1) {
      --polls_left_;
      return lock().unlock_returning(0);
    }
  }
  return cq.harvest_from(gate_, work, count, wc);
}

// One function, since for a lone frame the calls would cost a quarter of the work. Whatever it
// seldom needs is declared noinline.
[[gnu::flatten, gnu::noinline]] int Pool::finish_lone(CompletionQueue& cq, int count, ibv_wc* wc) {
  return cq.harvest_with(gate_, count, wc, [this](Harvest& harvest) {
    take_turn(harvest, [this] { dispatch(gate_.batch[0]); });
  });
}

void Pool::drain() {
  draining_ = true;
  progress();
  draining_ = false;
}

inline void Pool::dispatch(const ibv_wc& wc) {
  const auto work = static_cast<Connection::Work>(wc.wr_id >> 16 & 0xff);
  if (work == Connection::Work::plain) return on_plain_done(wc);
  Connection* connection = connections_[wc.wr_id >> 32].get();
  if (connection == nullptr) return;
  if (work == Connection::Work::operation || work == Connection::Work::payload) {
    on_operation_done(*connection, wc);
  } else if (wc.status != IBV_WC_SUCCESS) {
    (wc.status == IBV_WC_WR_FLUSH_ERR ? connection->flushed : connection->failed) = true;
    break_connection(*connection, ibv_wc_status_str(wc.status));
  } else if (work == Connection::Work::receive) {
    on_receive(*connection, wc);
  } else {
    const bool was_blocked = !connection->has_free_frame();
    connection->frame_done(static_cast<uint16_t>(wc.wr_id));
    if (was_blocked || connection->closing()) busy_.push_back(*connection);
  }
}

void Pool::call_background() {
  if (std::exchange(next_due_, Time::min()) != Time::min() && !in_background_) wake_background();
}

void Pool::ask_for_room() {
  asked_for_room_ = true;
  wake_background();
}

Clock::duration Pool::jitter(Clock::duration around) {
  return around / 2 + around * (random_() % 256) / 256;
}

Time Pool::housekeep(Time now) {
  if (!listeners_) return kNever;
  struct InBackground {
    Pool& pool;
    ~InBackground() { pool.in_background_ = false; }
  } const in_background{*this};
  in_background_ = true;

  bool changed = asked_for_room_ || now >= next_due_;
  for (int events = 0; events < kMostCmEventsInATurn; ++events) {
    const std::optional<CmEvent> event = cm_->next();
    if (!event) break;
    on_cm_event(*event, Clock::now());
    changed = true;
  }
  if (!changed) return next_due_;

  // If a step throws, the reactor comes back, and must find the work still due.
  try {
    now = Clock::now();
    next_due_ = kNever;
    progress();
    for (size_t i = 0; i < connections_.size(); ++i) {
      if (connections_[i]) watch_connection(*connections_[i], now);
    }
    for (Flow& flow : flows_) watch_flow(flow, now);
    grant_places(now);
    transmit();
  } catch (const std::exception&) {
    next_due_ = Time::min();
    throw;
  }
  return next_due_;
}

}  // namespace verbshim
