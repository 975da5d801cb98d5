#include "tests/models/fabric.h"

#include <rdma/ib_user_verbs.h>

#include <csignal>
#include <cstdlib>
#include <string_view>
#include <thread>

namespace model {
namespace {

std::unique_ptr<Adapter> chosen_adapter() {
  const char* setting = std::getenv("MODEL_ADAPTER");
  const std::string_view name = setting != nullptr ? setting : "";
  if (name == "irdma-roce" || name == "irdma-iwarp") return make_irdma(name == "irdma-iwarp");
  if (name == "erdma") return make_erdma();
  if (name == "mana") return make_mana();
  if (name == "ionic") return make_ionic();
  die("set MODEL_ADAPTER to irdma-roce, irdma-iwarp, erdma, mana or ionic");
}

void keep_time(Fabric& self) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, nullptr);
  std::unique_lock lock(self.mutex);
  for (;;) {
    if (self.timers.empty()) {
      self.timers_changed.wait(lock);
    } else if (const Clock::time_point due = self.timers.begin()->first; due > Clock::now()) {
      self.timers_changed.wait_until(lock, due);
    } else {
      self.timers.extract(self.timers.begin()).mapped()();
    }
  }
}

Fabric& start() {
  // Never destroyed, since verbs are called during exit.
  Fabric& self = *new Fabric;
  self.adapter = chosen_adapter();
  self.hosts[1].index = 1;
  const auto unlock = [] { fabric().mutex.unlock(); };
  pthread_atfork([] { fabric().mutex.lock(); }, unlock, unlock);
  std::thread(keep_time, std::ref(self)).detach();
  return self;
}

}  // namespace

Fabric& fabric() {
  static Fabric& self = start();
  return self;
}

ibv_gid Host::gid() const {
  ibv_gid mapped{};
  mapped.raw[10] = mapped.raw[11] = 0xff;
  const in_addr own = address();
  std::memcpy(&mapped.raw[12], &own, sizeof own);
  return mapped;
}

Qp* Host::find_qp(uint32_t number) const {
  const auto found = qps.find(number);
  return found != qps.end() ? found->second : nullptr;
}

Cq* Host::find_cq(uint32_t number) const {
  const auto found = cqs.find(number);
  return found != cqs.end() ? found->second : nullptr;
}

Host* find_host(const ibv_gid& gid) {
  for (Host& host : fabric().hosts) {
    if (std::ranges::equal(host.gid().raw, gid.raw)) return &host;
  }
  return nullptr;
}

Host* find_host(in_addr address) {
  for (Host& host : fabric().hosts) {
    if (host.address().s_addr == address.s_addr) return &host;
  }
  return nullptr;
}

void start_timer(std::optional<Timers::iterator>& timer, Clock::duration delay,
                 std::function<void()> action) {
  cancel_timer(timer);
  timer = fabric().timers.emplace(Clock::now() + delay, [&timer, action = std::move(action)] {
    timer.reset();
    action();
  });
  fabric().timers_changed.notify_one();
}

void cancel_timer(std::optional<Timers::iterator>& timer) {
  if (timer) fabric().timers.erase(*timer);
  timer.reset();
}

void EventSource::raise(ibv_event_type type) {
  if (!async_events) return;
  const ib_uverbs_async_event_desc event{user_handle, type, 0};
  ++async_event_count;
  async_events->write(&event);
}

void Cq::signal(bool solicited) {
  if (!channel || armed == Armed::no || (armed == Armed::solicited && !solicited)) return;
  armed = Armed::no;
  ++completion_event_count;
  channel->write(&user_handle);
}

}  // namespace model
