#include "emul/reactor.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <csignal>

#include "emul/lock.h"
#include "emul/log.h"

namespace verbshim {
namespace {

using namespace std::chrono_literals;

constexpr auto kRetryAfterFailure = 50ms;

Time call(Watcher& watcher, bool was_woken) {
  const Time now = Clock::now();
  try {
    return was_woken ? watcher.on_wake(now) : watcher.on_timeout(now);
  } catch (const std::exception& error) {
    log(LogLevel::info, "background work failed and will be tried again: %s", error.what());
    return now + kRetryAfterFailure;
  }
}

}  // namespace

Reactor& Reactor::instance() {
  // Never destroyed: the thread may be running while the process exits.
  struct Instance {
    const Instance* parents;  // Or a leak checker would report it in a forked child.
    Reactor reactor;
  };
  static Instance* current = nullptr;
  const Guard guard(process_lock());
  if (current == nullptr || current->reactor.inherited())
    current = new Instance{current, Reactor()};
  return current->reactor;
}

Reactor::Reactor() : generation_(fork_generation()) {}

bool Reactor::inherited() const { return generation_ != fork_generation(); }

void Reactor::start() {
  Descriptor epoll(epoll_create1(EPOLL_CLOEXEC));
  Descriptor interrupt(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  epoll_event interest{.events = EPOLLIN, .data = {.ptr = nullptr}};
  check(epoll_ctl(epoll.get(), EPOLL_CTL_ADD, interrupt.get(), &interest));
  epoll_ = std::move(epoll);
  interrupt_ = std::move(interrupt);

  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const int error = pthread_create(
      &thread_, nullptr,
      [](void* self) -> void* {
        pthread_setname_np(pthread_self(), "verbshim");
        static_cast<Reactor*>(self)->run();
        return nullptr;
      },
      this);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  check(error);
}

void Reactor::add(Watcher& watcher) {
  const std::lock_guard lifecycle(lifecycle_);
  const std::lock_guard guard(mutex_);
  due_.reserve(std::bit_ceil(deadlines_.size() + 1));
  deadlines_.emplace(&watcher, kNever);
  try {
    stopping_ = false;
    if (users_ == 0) start();
  } catch (const std::exception&) {
    deadlines_.clear();
    throw;
  }
  ++users_;
}

void Reactor::remove(Watcher& watcher) {
  if (inherited()) return;
  {
    // Without `lifecycle_`: the watcher may be waiting for librdmacm, and librdmacm for a remove().
    std::unique_lock guard(mutex_);
    if (deadlines_.erase(&watcher) == 0) return;
    returned_.wait(guard, [&] { return running_ != &watcher; });
  }
  const std::lock_guard lifecycle(lifecycle_);
  if (--users_ != 0) return;
  {
    const std::lock_guard guard(mutex_);
    stopping_ = true;
  }
  eventfd_write(interrupt_.get(), 1);
  pthread_join(thread_, nullptr);
  epoll_ = {};
  interrupt_ = {};
}

void Reactor::watch_edges(Watcher& watcher, int fd) {
  epoll_event interest{.events = EPOLLIN | EPOLLET, .data = {.ptr = &watcher}};
  check(epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &interest));
}

void Reactor::watch(Watcher& watcher, int fd) {
  epoll_event interest{.events = EPOLLIN, .data = {.ptr = &watcher}};
  check(epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &interest));
}

void Reactor::unwatch(int fd) {
  if (!inherited()) epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
}

void Reactor::wake(Watcher& watcher) {
  if (inherited()) return;
  const NoCancel no_cancel;
  const std::lock_guard guard(mutex_);
  const auto found = deadlines_.find(&watcher);
  if (found == deadlines_.end() || found->second == Time::min()) return;
  found->second = Time::min();
  eventfd_write(interrupt_.get(), 1);
}

// Returns the epoll time-out until the next deadline.
int Reactor::collect_due(Time now) {
  Time next = kNever;
  for (const auto& [watcher, deadline] : deadlines_) {
    if (deadline <= now) due_.push_back(watcher);
    next = std::min(next, deadline);
  }
  if (next == kNever) return -1;
  if (next <= now) return 0;
  return static_cast<int>(
      std::chrono::ceil<std::chrono::milliseconds>(std::min<Clock::duration>(next - now, 1h))
          .count());
}

void Reactor::call_due() {
  std::unique_lock guard(mutex_);
  while (!due_.empty()) {
    Watcher* watcher = due_.back();
    due_.pop_back();
    auto found = deadlines_.find(watcher);
    if (found == deadlines_.end()) continue;
    const bool was_woken = std::exchange(found->second, kNever) == Time::min();
    running_ = watcher;
    guard.unlock();
    const Time next = call(*watcher, was_woken);
    guard.lock();
    running_ = nullptr;
    returned_.notify_all();
    found = deadlines_.find(watcher);
    if (found != deadlines_.end()) found->second = std::min(found->second, next);
  }
}

void Reactor::run() {
  std::array<epoll_event, 64> ready{};
  for (int count = 0;;) {
    int timeout = 0;
    {
      const std::lock_guard guard(mutex_);
      if (stopping_) return;
      for (int i = 0; i < count; ++i) {
        eventfd_t ignored = 0;
        if (ready[i].data.ptr == nullptr) eventfd_read(interrupt_.get(), &ignored);
        const auto found = deadlines_.find(static_cast<Watcher*>(ready[i].data.ptr));
        if (found != deadlines_.end()) found->second = Time::min();
      }
      timeout = collect_due(Clock::now());
    }
    if (timeout == 0) {
      call_due();
      const std::lock_guard guard(mutex_);
      timeout = collect_due(Clock::now());
      due_.clear();
    }
    count = epoll_wait(epoll_.get(), ready.data(), ready.size(), timeout);
  }
}

}  // namespace verbshim
