#pragma once

namespace verbshim {

enum class LogLevel { error, warn, info, debug };

void set_log_level(LogLevel level) noexcept;

// Writes one line to stderr and leaves errno alone. Control characters are replaced, so text from
// users or peers cannot forge a line or drive the terminal.
[[gnu::format(printf, 2, 3), gnu::cold]] void log(LogLevel level, const char* format, ...) noexcept;

}  // namespace verbshim
