#pragma once

#include <chrono>

#include "tools/verbs/connections.h"

namespace verbshim::tools {

// The client sends batches of messages, and the server answers each batch with one message. So no
// message ever lacks a receive, which on iWARP would be fatal.
struct Load {
  uint32_t bytes;
  uint32_t batch;
  uint32_t batches_in_flight;

  [[nodiscard]] uint32_t queue_depth() const { return std::max(16U, batch * batches_in_flight); }
};

// For both ends. The client warms up for half of `duration`, then measures for that long, and
// returns the messages that were answered in a second. The server returns 0.
double run_load(TestBed& bed, const Workbench& bench, const Path& path, const Load& load,
                std::chrono::milliseconds duration);

}  // namespace verbshim::tools
