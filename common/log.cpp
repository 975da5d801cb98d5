#include "common/log.h"

#include <array>
#include <cinttypes>
#include <cstdarg>
#include <cstdio>
#include <functional>
#include <memory>

#include "common/lock.h"
#include "common/log_limiter.h"
#include "common/log_output.h"

namespace verbshim {
namespace {

constexpr LogLimiter::Rate kProblemRate{.burst = 10, .interval = 1min};
constexpr LogLimiter::Rate kInfoRate{.burst = 100, .interval = 1s};

using LogMessage = std::array<char, 1024>;

// The lines that have one format and one level.
struct LineKind {
  const char* format = nullptr;
  LogLevel level = LogLevel::error;
  LogLimiter limiter;
  uint64_t left_out = 0;  // Since the last one that was written.
  std::array<char, 320> last_left_out{};
};

// It has no destructor and uses no heap, since lines are written during exit and when memory is
// out.
struct LineKinds {
  Lock lock;  // A leaf. Guards `all`.
  std::array<LineKind, 128> all{};

  // The last entry serves all kinds that find no room.
  LineKind& find(const char* format, LogLevel level) {
    LineKind& kind = *std::find_if(all.begin(), all.end() - 1, [&](const LineKind& each) {
      return each.format == nullptr || (each.format == format && each.level == level);
    });
    kind.format = format;
    kind.level = level;
    return kind;
  }
};

constinit std::atomic<LogLevel> threshold{LogLevel::warn};
constinit std::atomic<LogTarget> destination{LogTarget::standard_error};
constinit LineKinds line_kinds;

Lock& line_kinds_lock() {
  // The counts, and any holder of the lock, stay in the parent.
  [[maybe_unused]] static const int installed =
      pthread_atfork(nullptr, nullptr, [] { std::construct_at(&line_kinds); });
  return line_kinds.lock;
}

void emit(LogLevel level, const char* message) {
  if (level > threshold) return;
  const int saved_errno = errno;
  if (destination != LogTarget::syslog || !send_to_syslog(kSyslogSocket, level, message)) {
    write_to_stderr(level, message);
  }
  errno = saved_errno;
}

// Returns whether to write the message, to which it may add a remark.
bool admit(LogLevel level, const char* format, LogMessage& message) {
  const LogLimiter::Rate rate = level <= LogLevel::warn ? kProblemRate : kInfoRate;
  const Time now = Clock::now();
  const Guard guard(line_kinds_lock());
  LineKind& kind = line_kinds.find(format, level);
  if (!kind.limiter.admit(rate, now)) {
    ++kind.left_out;
    std::copy_n(message.begin(), kind.last_left_out.size() - 1, kind.last_left_out.begin());
    return false;
  }
  const size_t length = std::string_view(message.data()).size();
  char* const end = message.data() + length;
  if (const uint64_t count = std::exchange(kind.left_out, 0); count != 0) {
    snprintf(end, message.size() - length, " (and %" PRIu64 " more like it)", count);
  } else if (kind.limiter.is_empty(rate, now)) {
    snprintf(end, message.size() - length, " (more like it will be counted)");
  }
  return true;
}

// Keeps hashes in atomics, so that there is no lock to inherit at fork and nothing to destroy.
bool is_new(const std::string& message) {
  static constinit std::array<std::atomic<size_t>, 256> seen{};
  const size_t hash = std::hash<std::string>()(message) | 1U;
  for (auto& slot : seen) {
    size_t held = 0;
    if (slot.compare_exchange_strong(held, hash)) return true;
    if (held == hash) break;
  }
  return false;
}

[[gnu::destructor]] void write_counts_at_exit() { restart_log(); }

}  // namespace

void set_log_level(LogLevel level) noexcept { threshold = level; }
void set_log_target(LogTarget target) noexcept { destination = target; }

void log(LogLevel level, const char* format, ...) noexcept {
  const LogLevel least = threshold;
  if (level > least) return;
  const int saved_errno = errno;
  LogMessage message{};
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message.data(), message.size(), format, arguments);
  va_end(arguments);
  if (least == LogLevel::debug || admit(level, format, message)) emit(level, message.data());
  errno = saved_errno;
}

void log_once(LogLevel level, const std::string& message) noexcept {
  if (is_new(message)) emit(level, message.c_str());
}

void restart_log() noexcept {
  for (LineKind& kind : line_kinds.all) {
    // Writing may block, so it is done without the lock. exit() may come from a signal handler
    // that has interrupted the holder, so the lock is not waited for.
    if (!line_kinds_lock().try_lock()) continue;
    const LineKind before = kind;
    if (before.format != nullptr) {
      kind.limiter = {};
      kind.left_out = 0;
    }
    line_kinds.lock.unlock();
    if (before.format == nullptr) return;
    if (before.left_out == 0) continue;
    LogMessage message{};
    snprintf(message.data(), message.size(), "%s (the last of %" PRIu64 " that were counted)",
             before.last_left_out.data(), before.left_out);
    emit(before.level, message.data());
  }
}

}  // namespace verbshim
