#include "tests/unit/manual_clock.h"

#include <sys/epoll.h>
#include <unistd.h>

#include <atomic>
#include <stdexcept>

#include "provider/imports.h"
#include "tests/support/support.h"

namespace verbshim::test {
namespace {

std::atomic<int64_t> manual_nanoseconds;
std::atomic<uint64_t> idle_waits;

int manual_clock_gettime(clockid_t clock, timespec* time) {
  if (clock != CLOCK_MONOTONIC) return clock_gettime(clock, time);
  const int64_t now = manual_nanoseconds;
  *time = {now / std::nano::den, now % std::nano::den};
  return 0;
}

// The kernel knows nothing of this clock, so the thread looks at it every millisecond.
int manual_epoll_wait(int epoll, epoll_event* events, int room, int timeout_ms) {
  const int count = epoll_wait(epoll, events, room, timeout_ms == 0 ? 0 : 1);
  if (count == 0 && timeout_ms != 0) ++idle_waits;
  return count;
}

template <class Function>
void redirect_in_plugin(const char* symbol, Function* target) {
  const std::vector<Import> imports = find_imports(symbol, nullptr, "libverbshim-rdmav");
  if (imports.size() != 1 || !imports.front().redirect(reinterpret_cast<void*>(target)))
    throw std::logic_error(std::string("cannot redirect the plugin's ") + symbol);
}

}  // namespace

ManualClock::ManualClock() {
  manual_nanoseconds = std::chrono::steady_clock::now().time_since_epoch().count();
  redirect_in_plugin("clock_gettime", manual_clock_gettime);
  redirect_in_plugin("epoll_wait", manual_epoll_wait);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has done the same.
ManualClock::~ManualClock() {
  redirect_in_plugin("clock_gettime", clock_gettime);
  redirect_in_plugin("epoll_wait", epoll_wait);
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): it needs a live clock.
void ManualClock::advance(std::chrono::nanoseconds span) const {
  manual_nanoseconds += span.count();
  // The first wait may have begun before the time changed.
  const uint64_t settled = idle_waits + 2;
  for (Deadline deadline; idle_waits < settled && !plugin_threads().empty();) {
    deadline.pause("the plugin's thread to be idle");
    usleep(300);
  }
}

}  // namespace verbshim::test
