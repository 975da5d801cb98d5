#pragma once

#include "common/log.h"

// The two places that a line of the log can go to. Both calls may change errno.
namespace verbshim {

inline constexpr const char* kSyslogSocket = "/dev/log";

void write_to_stderr(LogLevel level, const char* message) noexcept;

// Returns false, without waiting, if the socket does not take the line. This does not use
// syslog(3), which would take the host program's name, facility and mask, and can block.
bool send_to_syslog(const char* socket_path, LogLevel level, const char* message) noexcept;

}  // namespace verbshim
