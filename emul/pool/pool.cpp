#include "emul/pool/pool.h"

#include "common/log.h"

namespace verbshim {
namespace {

constexpr int kMaxCmEventsInATurn = 64;
constexpr uint32_t kConnectionsInTheFirstCq = 64;
constexpr uint32_t kUnclaimedEntries = UdFallback::kMaxSends + FrameSrq::kMaxFrames;
// A second CQ would slow every poll, so the first has room for a raw connection each way, and
// for datagrams.
constexpr uint32_t kSpareEntries =
    FrameRing::kMaxPreposted + FrameRing::kMaxRequests + DatagramSocket::kCqEntries;
constexpr uint32_t kTriesOnAnOwnPort = 16;

}  // namespace

Pool::Pool(DeviceContext& ctx)
    : Engine(ctx),
      transport_(
          *this,
          [this](const TxFlow& flow) -> FrameChannel* {
            Connection* connection = cache_.shared_for(flow);
            return connection != nullptr && connection->is_open() ? connection : nullptr;
          },
          [this](const FrameChannel& channel, const wire::Open& open) {
            cache_.fence(channel, open.source_incarnation, open.target);
          }) {
  self_served_ = &raw_polls_;
}

Pool::~Pool() {
  linger_.stop();
  if (listeners_) {
    reactor_->unwatch(listeners_->channel.fd());
    const Guard guard(lock());
    is_open_ = false;
    cache_.destroy_if([](const Connection&) { return true; });
  }
  cache_.manager.stop();
  datagram_setup_.close();
  for (const Standby& standby : cache_.standbys) reactor_->unwatch(standby.channel.get()->fd);
  stop();
}

void Pool::open() {
  const Guard opening(opening_);
  start();
  linger_.start();
  if (!cache_.pd) cache_.pd = ctx_.device.alloc_pd();
  if (datagram_cq_ == nullptr) {
    const uint32_t connections = std::min(ctx_.options.pool_size, kConnectionsInTheFirstCq) + 1;
    const int size =
        std::min<int>(kUnclaimedEntries + FrameRing::kMaxRequests +
                          connections * (2 * wire::kMaxDepth + wire::kMaxRts) + kSpareEntries,
                      ctx_.device.limits().max_cqe);
    Owned<ibv_cq> cq = create_internal_cq(size);
    const Guard guard(lock());
    add_internal_cq(std::move(cq), size - static_cast<int>(kUnclaimedEntries));
    datagram_cq_ = cqs_.front().cq.get();
  }
  if (!listeners_) {
    listeners_.emplace(ctx_.device);
    open_standbys();
  }
  const Guard guard(lock());
  if (!is_open_) reactor_->watch(*this, listeners_->channel.fd());
  is_open_ = true;
}

// A standby that cannot be used never keeps the program from its own device.
void Pool::open_standbys() {
  for (const std::string& name : ctx_.options.pool_standby) {
    try {
      std::unique_ptr<StandbyDevice> device = StandbyDevice::open(ctx_.device, name);
      const auto is_the_same = [&](const Standby& known) {
        return strcmp(known.device.name(), device->device().name()) == 0;
      };
      if (!device || std::ranges::any_of(cache_.standbys, is_the_same)) continue;
      const Guard guard(lock());
      const Standby& standby =
          cache_.standbys.emplace_back(std::move(device), ctx_.regions, *reactor_);
      reactor_->watch(*this, standby.channel.get()->fd);
      for (const Route& address : standby.context->addresses()) {
        transport_.paths.own_standbys.push_back(
            {.rail = static_cast<uint8_t>(cache_.standbys.size()), .route = address});
      }
    } catch (const std::exception& error) {
      log(LogLevel::warn, "%s: pool_standby cannot use '%s': %s", ctx_.device.name(), name.c_str(),
          error.what());
    }
  }
}

void Pool::withdraw(const Region& region) {
  std::array<Owned<ibv_mr>, Options::kMaxStandbys> twins;  // They go after the lock is let go.
  const Guard guard(lock());
  std::ranges::transform(cache_.standbys, twins.begin(),
                         [&](Standby& standby) { return standby.mirror.take(region.key); });
  for (Connection& connection : cache_.all()) {
    if (!connection.ring.keys || !connection.ring.keys->forget(region.rkey)) continue;
    connection.add_extension(wire::Kind::key_revoked, wire::Key{region.rkey});
    transport_.scheduler.ready.push_back(connection);
  }
  transport_.transmit();
}

bool Pool::has_other_paths(const Route& route) {
  const Guard guard(lock());
  return transport_.paths.find(route) != nullptr;
}

bool Pool::listen(RxEndpoint& receiver, bool is_last_resort) {
  const PortRange& range = ctx_.options.pool_ports;
  boost::container::static_vector<uint16_t, kMaxPortChoices> ports;
  for (uint8_t choice = 0; choice < port_choices(receiver.service); ++choice) {
    ports.push_back(port_for(range, receiver.number, choice));
  }
  const auto held =
      std::ranges::find_if(ports, [&](uint16_t port) { return listeners_->holds(port); });
  if (held != ports.end()) {
    ports = {*held};
  } else if (!is_last_resort && listeners_->has_its_share(range)) {
    return false;
  }
  for (const uint16_t port : ports) {
    if (!listeners_->take(port)) continue;
    const ScopeExit on_failure([&] {
      if (receiver.port == 0) listeners_->release(port);
    });
    const Guard guard(lock());
    if (transport_.rx_flows.add(receiver)) receiver.port = port;
    return receiver.port != 0;
  }
  return false;
}

// The number selects a single port, and the port has a single owner on the host.
void Pool::listen_on_a_free_number(RxEndpoint& receiver, uint32_t first, uint32_t last) {
  const PortRange& ports = ctx_.options.pool_ports;
  const uint32_t count = port_count(ports);
  const uint32_t offset = random_id() % count;
  for (uint32_t tried = 0; tried < kTriesOnAnOwnPort + count; ++tried) {
    const uint16_t own = tried < kTriesOnAnOwnPort ? listeners_->any() : 0;
    const uint32_t multiple = first / count + 1 + random_id() % ((last - first) / count - 2);
    receiver.number = multiple * count + (own != 0 ? own - ports.first : (offset + tried) % count);
    if (listen(receiver, true)) return;
  }
  fail_for_lack_of_ports();
}

void Pool::fail_for_lack_of_ports() const {
  log(LogLevel::error,
      "%s: cannot listen: other processes hold the ports that are needed (widen pool_ports), or "
      "the device has no address",
      ctx_.device.name());
  fail(EADDRINUSE);
}

void Pool::remove(RxEndpoint& receiver) {
  if (receiver.port == 0) return;
  const ScopeExit release_port([&] { listeners_->release(std::exchange(receiver.port, 0)); });
  const Guard guard(lock());
  transport_.rx_flows.remove(receiver);
  reset(receiver);
}

void Pool::reset(RxEndpoint& receiver) {
  cache_.destroy_if([&](const Connection& connection) { return connection.target == &receiver; });
  transport_.rx_flows.reset(receiver);
  transport_.transmit();
}

void Pool::reset(TxEndpoint& sender) {
  transport_.tx_flows.discard(sender);
  for (auto& [key, peer] : sender.peers) {
    if (peer.flow) transport_.tx_flows.fail(*peer.flow, IBV_WC_WR_FLUSH_ERR);
  }
  sender.last_flow = nullptr;
  sender.peers.clear();
  cache_.destroy_if([&](const Connection& connection) { return connection.owner == &sender; });
}

void Pool::review_admissions() {
  cache_.destroy_if(&Connection::is_outdated);
  transport_.rx_flows.resume_starved(true);
  transport_.transmit();
}

void Pool::receives_posted() {
  transport_.raw_receiver.on_receives_posted();
  transport_.rx_flows.resume_starved(false);
  transport_.transmit();
}

void Pool::process(int count, PollOutput& output) {
  transport_.during_poll(output, [&] {
    poll_internal_cqs(
        count, [] { return true; },
        [this](int batch) {
          for (int i = 0; i < batch; ++i) dispatch(polling_.batch[i]);
        });
  });
}

int Pool::finish_poll(CompletionQueue& cq, int work, int count, ibv_wc* wc) {
  if (work == PollContext::kDelayedAcks && transport_.scheduler.count_empty_poll())
    return lock().unlock_returning(0);
  if (work < PollContext::kBatch && work > 0 && is_raw(kind_of(polling_.batch[0])))
    return finish_raw_poll(cq, work, count, wc);
  if ((work & ~PollContext::kDelayedAcks) == 1) return finish_poll_of_one(cq, count, wc);
  return cq.finish_poll(polling_, work, count, wc);
}

// This is one function, since for a lone frame the calls would cost a quarter of the work. Whatever
// it seldom needs is declared noinline.
[[gnu::flatten, gnu::noinline]] int Pool::finish_poll_of_one(CompletionQueue& cq, int count,
                                                             ibv_wc* wc) {
  return cq.finish_poll_with(polling_, count, wc, [this](PollOutput& output) {
    transport_.during_poll(output, [this] { dispatch(polling_.batch[0]); });
  });
}

// The fast path for bare messages, which leave nothing to transmit.
[[gnu::flatten, gnu::noinline]] int Pool::finish_raw_poll(CompletionQueue& cq, int arrived,
                                                          int count, ibv_wc* wc) {
  return cq.finish_poll_with(polling_, count, wc, [this, arrived](PollOutput& output) {
    raw_polls_.add();
    const ibv_wc* next = polling_.batch.data();
    const ibv_wc* const end = next + arrived;
    do {
      const WorkKind kind = kind_of(*next);
      Connection* connection = is_raw(kind) ? cache_.at(index_of(*next)) : nullptr;
      if (connection == nullptr || next->status != IBV_WC_SUCCESS ||
          !(kind == WorkKind::raw_send
                ? transport_.raw_sender.complete_alone(*connection, output)
                : transport_.raw_receiver.deliver(*connection, *next, output))) [[unlikely]] {
        return dispatch_all({next, end}, output);
      }
    } while (++next != end);
  });
}

void Pool::dispatch_all(std::span<const ibv_wc> completions, PollOutput& output) {
  transport_.during_poll(output, [&] {
    for (const ibv_wc& wc : completions) dispatch(wc);
  });
}

void Pool::dispatch_unconnected(const ibv_wc& wc) {
  if (kind_of(wc) == WorkKind::plain_send) return transport_.ud.on_completion(wc);
  if (kind_of(wc) != WorkKind::local) return transport_.datagrams.on_completion(wc);
  if (const auto found = local_queues.find(wc.qp_num); found != local_queues.end())
    found->second(wc);
}

inline void Pool::dispatch(const ibv_wc& wc) {
  if (kind_of(wc) >= WorkKind::plain_send) return dispatch_unconnected(wc);
  Connection* connection = cache_.find(wc);
  if (connection == nullptr) return;
  // Only the peer's first frame can succeed in this state.
  if (connection->state() == Connection::State::accepted && wc.status == IBV_WC_SUCCESS)
      [[unlikely]] {
    cache_.mark_open(*connection);
  }
  transport_.on_completion(*connection, wc);
}

Time Pool::housekeep(Time /*now*/) {
  const Guard guard(lock());
  for (int events = 0; is_open_ && events < kMaxCmEventsInATurn; ++events) {
    const auto event = cache_.manager.unlocked([this] { return listeners_->channel.next(); });
    if (!event) break;
    if (event->type == RDMA_CM_EVENT_CONNECT_REQUEST) {
      acceptor_.on_request(*event);
    } else {
      cache_.post(event->owner, [this, event](Connection& connection) {
        connection.is_probe() ? path_monitor_.on_event(connection, *event)
                              : connector_.on_event(connection, *event);
      });
    }
  }
  if (!is_open_) return kNever;
  const Time now = Clock::now();
  transport_.raw_receiver.recall_contended();
  const bool owes_a_slot = cache_.quota.was_asked();
  const Time next = transport_.housekeeping.run_if_due(owes_a_slot ? kNever : now, [&] {
    progress();
    path_monitor_.run(listeners_->channel, now);
    watchdog_.run(now);
    transport_.tx_flows.check_timers(now);
    transport_.datagrams.check_timers(now);
    balancer_.run(now);
    arbiter_.run(listeners_->channel, owes_a_slot, now);
    datagram_setup_.run(arbiter_.is_crowded(now), now);
    transport_.transmit();
  });
  return std::min(next, cache_.manager.supervise(now));
}

std::shared_ptr<Pool> SharedPool::get() {
  const Guard guard(lock_);
  std::shared_ptr<Pool> pool = pool_.lock();
  if (!pool) pool_ = pool = std::make_shared<Pool>(ctx_);
  return pool;
}

std::shared_ptr<Pool> SharedPool::existing() {
  const Guard guard(lock_);
  return pool_.lock();
}

}  // namespace verbshim
