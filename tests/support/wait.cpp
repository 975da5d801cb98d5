#include "tests/support/wait.h"

#include <poll.h>
#include <sched.h>
#include <unistd.h>

#include <ctime>
#include <stdexcept>
#include <string>

namespace verbshim::test {

Deadline::Deadline(int timeout_ms) : end_(monotonic_seconds() + timeout_ms / 1e3) {}

bool Deadline::wait() {
  constexpr unsigned kYieldingRounds = 200;
  constexpr useconds_t kNap = 200;
  if (monotonic_seconds() >= end_) return false;
  if (++rounds_ < kYieldingRounds) {
    sched_yield();
  } else {
    usleep(kNap);
  }
  return true;
}

void Deadline::pause(const char* awaited) {
  if (!wait()) throw_error(ETIMEDOUT, awaited);
}

double monotonic_seconds() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) / 1e9;
}

void sleep_ms(int milliseconds) { poll(nullptr, 0, milliseconds); }

bool is_readable(int fd, int timeout_ms) {
  pollfd entry{.fd = fd, .events = POLLIN, .revents = 0};
  int ready = 0;
  do {
    ready = poll(&entry, 1, timeout_ms);
  } while (ready < 0 && errno == EINTR);
  if (ready < 0) throw_error(errno, "poll");
  return ready != 0;
}

std::optional<ibv_wc> try_completion(ibv_cq* cq, int timeout_ms) {
  Deadline deadline(timeout_ms);
  do {
    ibv_wc wc{};
    const int count = ibv_poll_cq(cq, 1, &wc);
    if (count < 0) throw_error(EIO, "ibv_poll_cq");
    if (count != 0) return wc;
  } while (deadline.wait());
  return std::nullopt;
}

ibv_wc next_completion(ibv_cq* cq, int timeout_ms) {
  const auto wc = try_completion(cq, timeout_ms);
  if (!wc) throw_error(ETIMEDOUT, "waiting for a completion");
  return *wc;
}

ibv_wc next_success(ibv_cq* cq, int timeout_ms) {
  const ibv_wc wc = next_completion(cq, timeout_ms);
  if (wc.status == IBV_WC_SUCCESS) return wc;
  throw std::runtime_error("work request " + std::to_string(wc.wr_id) + " of queue pair " +
                           std::to_string(wc.qp_num) + ": " + ibv_wc_status_str(wc.status));
}

std::optional<ibv_async_event> try_async_event(ibv_context* context, int timeout_ms) {
  if (!is_readable(context->async_fd, timeout_ms)) return std::nullopt;
  ibv_async_event event{};
  check(ibv_get_async_event(context, &event), "ibv_get_async_event");
  ibv_ack_async_event(&event);
  return event;
}

ibv_async_event next_async_event(ibv_context* context, int timeout_ms) {
  const auto event = try_async_event(context, timeout_ms);
  if (!event) throw_error(ETIMEDOUT, "waiting for an asynchronous event");
  return *event;
}

ibv_cq* try_cq_event(ibv_comp_channel* channel, int timeout_ms) {
  if (!is_readable(channel->fd, timeout_ms)) return nullptr;
  ibv_cq* cq = nullptr;
  void* cq_context = nullptr;
  check(ibv_get_cq_event(channel, &cq, &cq_context), "ibv_get_cq_event");
  ibv_ack_cq_events(cq, 1);
  return cq;
}

ibv_cq* next_cq_event(ibv_comp_channel* channel, int timeout_ms) {
  ibv_cq* cq = try_cq_event(channel, timeout_ms);
  if (cq == nullptr) throw_error(ETIMEDOUT, "waiting for a completion event");
  return cq;
}

}  // namespace verbshim::test
