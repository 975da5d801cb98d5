#include "emul/progress/reactor.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "common/log.h"
#include "common/thread_placement.h"

namespace verbshim {
namespace {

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
  const ScopeExit restore([&] { pthread_sigmask(SIG_SETMASK, &before, nullptr); });
  thread_ = std::thread([this] { run(); });
}

void Reactor::add(Watcher& watcher) {
  const std::lock_guard lifecycle(lifecycle_);
  std::unique_lock guard(mutex_);
  const auto deadline = deadlines_.push({kNever, &watcher, false});
  try {
    watchers_.emplace(&watcher, deadline);
    stopping_ = false;
    if (users_ == 0) start();
  } catch (const std::exception&) {
    watchers_.erase(&watcher);
    deadlines_.erase(deadline);
    throw;
  }
  guard.unlock();
  if (users_++ == 0) place_thread(thread_.native_handle());
}

void Reactor::remove(Watcher& watcher) {
  if (inherited()) return;
  {
    // Without `lifecycle_`: the watcher may be waiting for librdmacm, and librdmacm for a remove().
    std::unique_lock guard(mutex_);
    const auto found = watchers_.extract(&watcher);
    if (!found) return;
    deadlines_.erase(found.mapped());
    returned_.wait(guard, [&] { return running_ != &watcher; });
  }
  const std::lock_guard lifecycle(lifecycle_);
  if (--users_ != 0) return;
  {
    const std::lock_guard guard(mutex_);
    stopping_ = true;
  }
  eventfd_write(interrupt_.get(), 1);
  thread_.join();
  epoll_ = {};
  interrupt_ = {};
}

void Reactor::watch(Watcher& watcher, int fd, bool on_edges) {
  epoll_event interest{.events = on_edges ? EPOLLIN | EPOLLET : EPOLLIN, .data = {.ptr = &watcher}};
  check(epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &interest));
}

void Reactor::unwatch(int fd) {
  if (!inherited()) epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
}

void Reactor::wake(Watcher& watcher) {
  if (inherited()) return;
  const NoCancel no_cancel;
  const std::lock_guard guard(mutex_);
  if (mark_woken(&watcher)) eventfd_write(interrupt_.get(), 1);
}

// Returns whether that is news.
bool Reactor::mark_woken(Watcher* watcher) {
  const auto found = watchers_.find(watcher);
  if (found == watchers_.end() || (*found->second).was_woken) return false;
  deadlines_.update(found->second, {std::min((*found->second).time, Clock::now()), watcher, true});
  return true;
}

// Gives each watcher that is due a turn, and returns the epoll time-out until the next deadline.
int Reactor::call_due() {
  std::unique_lock guard(mutex_);
  const Time start = Clock::now();
  for (size_t turns = deadlines_.size(); turns != 0 && !deadlines_.empty(); --turns) {
    const auto [time, watcher, was_woken] = deadlines_.top();
    if (time > start) break;
    deadlines_.update(watchers_[watcher], {kNever, watcher, false});
    running_ = watcher;
    guard.unlock();
    // A watcher that is due again at once goes behind the others.
    const Time next = std::max(call(*watcher, was_woken), Clock::now());
    guard.lock();
    running_ = nullptr;
    returned_.notify_all();
    const auto found = watchers_.find(watcher);
    if (found != watchers_.end() && !(*found->second).was_woken) {
      deadlines_.update(found->second, {next, watcher, false});
    }
  }
  if (deadlines_.empty() || deadlines_.top().time == kNever) return -1;
  const auto wait = std::clamp<Clock::duration>(deadlines_.top().time - Clock::now(), 0s, 1h);
  return static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(wait).count());
}

void Reactor::run() {
  pthread_setname_np(pthread_self(), "verbshim");
  std::array<epoll_event, 64> ready{};
  for (int count = 0;; count = epoll_wait(epoll_.get(), ready.data(), ready.size(), call_due())) {
    const std::lock_guard guard(mutex_);
    if (stopping_) return;
    for (int i = 0; i < count; ++i) {
      eventfd_t ignored = 0;
      if (ready[i].data.ptr == nullptr) eventfd_read(interrupt_.get(), &ignored);
      mark_woken(static_cast<Watcher*>(ready[i].data.ptr));
    }
  }
}

}  // namespace verbshim
