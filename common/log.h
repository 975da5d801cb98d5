#pragma once

#include <string>

namespace verbshim {

enum class LogLevel { error, warn, info, debug };
enum class LogTarget { standard_error, syslog };

void set_log_level(LogLevel level) noexcept;
void set_log_target(LogTarget target) noexcept;

// Writes one line and leaves errno alone. Control characters are replaced, so text from users or
// peers cannot forge a line or drive the terminal. Lines with the same `format`, which must be a
// literal, are counted instead of written when they come too often. Takes only a leaf lock.
[[gnu::format(printf, 2, 3), gnu::cold]] void log(LogLevel level, const char* format, ...) noexcept;

// Writes the line unless this process has written it before.
void log_once(LogLevel level, const std::string& message) noexcept;

// Writes the counts of the lines that were left out, and lets every kind of line through again.
void restart_log() noexcept;

}  // namespace verbshim
