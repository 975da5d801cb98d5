#include "tests/sim/event_pipe.h"

#include <fcntl.h>
#include <poll.h>
#include <pty.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

namespace sim {

void die(const char* why) {
  std::fprintf(stderr, "simulated device: %s\n", why);
  std::abort();
}

EventPipe::~EventPipe() {
  if (writer_ >= 0) close(writer_);
}

int EventPipe::open() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return -1;
  writer_ = ends[1];
  fcntl(writer_, F_SETFL, O_NONBLOCK);
  return ends[0];
}

int EventPipe::open_terminal() {
  termios mode{};
  cfmakeraw(&mode);
  return openpty(&terminal_, &writer_, nullptr, &mode, nullptr) == 0 ? terminal_ : -1;
}

void EventPipe::hang_up() {
  if (terminal_ < 0) die("only a removable device can be removed");
  close(writer_);
  writer_ = -1;
}

void EventPipe::write(const void* record) const {
  if (writer_ < 0) return;
  // This library also stands in for librdmacm, whose calls of write() go through the plugin.
  const iovec whole{const_cast<void*>(record), record_size_};
  if (writev(writer_, &whole, 1) < 0) die("thousands of events were left unread");
}

uint32_t EventPipe::withdraw(const void* object) const {
  // The program's end may be a blocking one, so read through another.
  const std::string path = "/proc/self/fd/" + std::to_string(writer_);
  const int reader =
      terminal_ >= 0 ? dup(terminal_) : ::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  if (reader < 0) die("cannot reopen an event pipe");
  std::vector<std::array<uint64_t, 2>> kept;
  uint32_t withdrawn = 0;
  pollfd readable{reader, POLLIN, 0};
  for (std::array<uint64_t, 2> record{};
       poll(&readable, 1, 0) > 0 && read(reader, record.data(), record_size_) > 0;) {
    if (record[0] == reinterpret_cast<uintptr_t>(object)) {
      ++withdrawn;
    } else {
      kept.push_back(record);
    }
  }
  for (const auto& record : kept) write(record.data());
  close(reader);
  return withdrawn;
}

}  // namespace sim
