#pragma once

#include <algorithm>
#include <cstdint>

#include "common/clock.h"

namespace verbshim {

// Decides which lines of one kind are written: a burst at once, and then one in each interval. It
// is a token bucket, kept as the time at which the bucket will be full again.
class LogLimiter {
 public:
  struct Rate {
    int burst;
    Clock::duration interval;
  };

  bool admit(Rate rate, Time now) {
    if (is_empty(rate, now)) return false;
    full_at_ = std::max(full_at_, now) + rate.interval;
    return true;
  }

  [[nodiscard]] bool is_empty(Rate rate, Time now) const {
    return full_at_ - now > (rate.burst - 1) * rate.interval;
  }

 private:
  Time full_at_;
};

}  // namespace verbshim
