#pragma once

#include "common/options.h"

namespace verbshim {

// Reads the settings file and the environment as they are now, for this program on `device`, and
// applies the log level. Each distinct problem is logged once per process. Thread-safe.
Options load_options(const char* device);

}  // namespace verbshim
