#pragma once

#include <sys/random.h>

#include <cstdint>

#include "common/error.h"

namespace verbshim {

// Never zero, which stands for "unknown" wherever these are used.
inline uint64_t random_id() {
  uint64_t value = 0;
  while (value == 0) {
    if (getrandom(&value, sizeof(value), 0) < 0 && errno != EINTR) fail(errno);
  }
  return value;
}

}  // namespace verbshim
