#pragma once

#include <sys/resource.h>

#include <cstdint>
#include <string>

// What the kernel shows of this process, and ways to change its surroundings for a scope.
namespace verbshim::test {

// Collects what is written to stderr, and passes it on at the end.
class CapturedLog {
 public:
  CapturedLog();
  CapturedLog(const CapturedLog&) = delete;
  CapturedLog& operator=(const CapturedLog&) = delete;
  ~CapturedLog();

  [[nodiscard]] std::string text() const;
  [[nodiscard]] bool mentions(const char* words) const;

 private:
  int saved_;
  int file_;
};

// Makes the locked-memory limit bind this thread and those it starts, even as root. It must outlive
// the devices that it applies to, since the kernel refuses them to changed credentials.
class ScopedLockLimit {
 public:
  ScopedLockLimit();
  ScopedLockLimit(const ScopedLockLimit&) = delete;
  ScopedLockLimit& operator=(const ScopedLockLimit&) = delete;
  ~ScopedLockLimit();

  void set(uint64_t bytes) const;
  void lift() const { set(previous_.rlim_cur); }

 private:
  rlimit previous_{};
};

uint64_t pinned_bytes();

}  // namespace verbshim::test
