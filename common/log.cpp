#include "common/log.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "common/error.h"

namespace verbshim {
namespace {

std::atomic<LogLevel> threshold{LogLevel::warn};

// A closed pipe on stderr must not kill the host with SIGPIPE.
void write_to_stderr(const char* text, size_t length) {
  const NoCancel no_cancel;
  sigset_t pipe_only;
  sigset_t before;
  sigemptyset(&pipe_only);
  sigaddset(&pipe_only, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &pipe_only, &before);
  if (write(STDERR_FILENO, text, length) < 0 && errno == EPIPE &&
      sigismember(&before, SIGPIPE) == 0) {
    const timespec no_wait{};
    sigtimedwait(&pipe_only, nullptr, &no_wait);
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

}  // namespace

void set_log_level(LogLevel level) noexcept { threshold.store(level, std::memory_order_relaxed); }

void log(LogLevel level, const char* format, ...) noexcept {
  if (level > threshold.load(std::memory_order_relaxed)) return;
  const int saved_errno = errno;
  constexpr std::array kNames{"error", "warning", "info", "debug"};
  std::array<char, 1024> line{};
  const int prefix =
      snprintf(line.data(), line.size(), "verbshim: %s: ", kNames[static_cast<size_t>(level)]);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(line.data() + prefix, line.size() - prefix, format, arguments);
  va_end(arguments);
  const size_t length = strlen(line.data());
  std::replace_if(
      line.begin(), line.begin() + length, [](unsigned char c) { return c < ' ' || c == 0x7f; },
      '?');
  line[length] = '\n';
  write_to_stderr(line.data(), length + 1);
  errno = saved_errno;
}

}  // namespace verbshim
