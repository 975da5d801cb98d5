#pragma once

#include <optional>

#include "tests/support/handles.h"

namespace verbshim::test {

// Long enough for an emulated machine on a busy host. Only a failing test waits this long.
constexpr int kPatienceMs = 20'000;

// Paces a polling loop: `for (Deadline deadline; !done(); deadline.pause("what is awaited"))`.
class Deadline {
 public:
  explicit Deadline(int timeout_ms = kPatienceMs);
  // Yields the CPU, and sleeps briefly once the wait has grown long. False when time is up.
  bool wait();
  // As wait(), but throws when time is up.
  void pause(const char* awaited);

 private:
  double end_;
  unsigned rounds_ = 0;
};

double monotonic_seconds();
void sleep_ms(int milliseconds);
bool is_readable(int fd, int timeout_ms);

// The try_ forms return nothing when time is up; the others throw.
std::optional<ibv_wc> try_completion(ibv_cq* cq, int timeout_ms = 0);
ibv_wc next_completion(ibv_cq* cq, int timeout_ms = kPatienceMs);
// Also throws for an error status.
ibv_wc next_success(ibv_cq* cq, int timeout_ms = kPatienceMs);

// Events come back already acknowledged.
std::optional<ibv_async_event> try_async_event(ibv_context* context, int timeout_ms = 0);
ibv_async_event next_async_event(ibv_context* context, int timeout_ms = kPatienceMs);
ibv_cq* try_cq_event(ibv_comp_channel* channel, int timeout_ms = 0);
ibv_cq* next_cq_event(ibv_comp_channel* channel, int timeout_ms = kPatienceMs);

}  // namespace verbshim::test
