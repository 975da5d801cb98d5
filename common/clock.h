#pragma once

#include <chrono>
#include <ctime>

namespace verbshim {

using namespace std::chrono_literals;

// Every timer reads this clock. Tests drive it by redirecting the plugin's clock_gettime().
struct Clock {
  using duration = std::chrono::nanoseconds;
  using time_point = std::chrono::time_point<Clock, duration>;

  static time_point now() noexcept {
    timespec time{};
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time_point(std::chrono::seconds(time.tv_sec) + duration(time.tv_nsec));
  }
};

using Time = Clock::time_point;
inline constexpr Time kNever = Time::max();

}  // namespace verbshim
