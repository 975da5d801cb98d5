#pragma once

#include <fcntl.h>
#include <unistd.h>

#include "common/error.h"

namespace verbshim {

// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  // Takes the result of the call that made the descriptor, and throws if that failed.
  explicit Descriptor(int fd) : fd_(fd) {
    if (fd < 0) fail(errno);
  }
  // The same, but a failure leaves it empty.
  Descriptor(int fd, std::nothrow_t /*tag*/) noexcept : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor() {
    const NoCancel no_cancel;
    if (fd_ >= 0) close(fd_);
  }

  [[nodiscard]] int get() const { return fd_; }
  int release() { return std::exchange(fd_, -1); }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

inline void make_non_blocking(int fd) {
  check(fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK));
}

}  // namespace verbshim
