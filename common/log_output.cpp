#include "common/log_output.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <syslog.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <cstring>

#include "common/descriptor.h"

namespace verbshim {
namespace {

using OutputLine = std::array<char, 1200>;

const char* name_of(LogLevel level) {
  constexpr std::array kNames{"error", "warning", "info", "debug"};
  return kNames[static_cast<size_t>(level)];
}

// Replaces C0 and C1 control characters, and returns the length.
size_t make_harmless(OutputLine& line) {
  size_t i = 0;
  for (; line[i] != '\0'; ++i) {
    const auto byte = static_cast<unsigned char>(line[i]);
    const bool is_c1 = byte == 0xc2 && (static_cast<unsigned char>(line[i + 1]) & 0xe0U) == 0x80;
    if (is_c1) line[i + 1] = '?';
    if (is_c1 || byte < ' ' || byte == 0x7f) line[i] = '?';
  }
  return i;
}

}  // namespace

void write_to_stderr(LogLevel level, const char* message) noexcept {
  OutputLine line{};
  snprintf(line.data(), line.size(), "verbshim: %s: %.1024s", name_of(level), message);
  const size_t length = make_harmless(line);
  line[length] = '\n';

  // A closed pipe on stderr must not kill the host with SIGPIPE.
  const NoCancel no_cancel;
  sigset_t pipe_only;
  sigset_t before;
  sigemptyset(&pipe_only);
  sigaddset(&pipe_only, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &pipe_only, &before);
  if (write(STDERR_FILENO, line.data(), length + 1) < 0 && errno == EPIPE &&
      sigismember(&before, SIGPIPE) == 0) {
    const timespec no_wait{};
    sigtimedwait(&pipe_only, nullptr, &no_wait);
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

bool send_to_syslog(const char* socket_path, LogLevel level, const char* message) noexcept {
  constexpr std::array kSeverities{LOG_ERR, LOG_WARNING, LOG_INFO, LOG_DEBUG};
  // The daemon adds the time, which here would need the host's time zone and its lock.
  OutputLine line{};
  snprintf(line.data(), line.size(), "<%d>verbshim[%d]: %.64s: %s: %.1024s",
           LOG_USER | kSeverities[static_cast<size_t>(level)], getpid(),
           program_invocation_short_name, name_of(level), message);
  const size_t length = make_harmless(line);

  // A socket that was kept could be closed by the program, and its number used again.
  const NoCancel no_cancel;
  const Descriptor sender(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                          std::nothrow);
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  snprintf(address.sun_path, sizeof(address.sun_path), "%s", socket_path);
  return sender && sendto(sender.get(), line.data(), length, MSG_NOSIGNAL,
                          reinterpret_cast<const sockaddr*>(&address), sizeof(address)) >= 0;
}

}  // namespace verbshim
