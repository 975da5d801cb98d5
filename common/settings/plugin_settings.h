#pragma once

#include "common/options.h"

namespace verbshim {

// Reads the settings file and the environment as they are now, for this program on `device`, and
// publishes them. Those of the log and the background thread apply to the whole process. Each
// distinct problem is logged once per process. Thread-safe.
Options load_options(const char* device);

}  // namespace verbshim
