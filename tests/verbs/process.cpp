#include "tests/verbs/process.h"

#include <linux/capability.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>

#include "tests/support/handles.h"
#include "tests/support/threads.h"

namespace verbshim::test {
namespace {

void allow_unlimited_locking(bool allowed) {
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3, .pid = 0};
  __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3]{};
  syscall(SYS_capget, &header, sets);
  sets[0].effective &= ~CAP_TO_MASK(CAP_IPC_LOCK);
  if (allowed) sets[0].effective |= sets[0].permitted & CAP_TO_MASK(CAP_IPC_LOCK);
  syscall(SYS_capset, &header, sets);
}

}  // namespace

CapturedLog::CapturedLog() : saved_(dup(STDERR_FILENO)), file_(memfd_create("log", MFD_CLOEXEC)) {
  if (saved_ < 0 || file_ < 0 || dup2(file_, STDERR_FILENO) < 0) throw_error(errno, "stderr");
}

CapturedLog::~CapturedLog() {
  dup2(saved_, STDERR_FILENO);
  std::fputs(text().c_str(), stderr);
  close(saved_);
  close(file_);
}

std::string CapturedLog::text() const {
  std::string text;
  char block[4096];
  ssize_t length = 0;
  while ((length = pread(file_, block, sizeof block, static_cast<off_t>(text.size()))) > 0) {
    text.append(block, length);
  }
  return text;
}

bool CapturedLog::mentions(const char* words) const {
  return text().find(words) != std::string::npos;
}

ScopedLockLimit::ScopedLockLimit() {
  check(getrlimit(RLIMIT_MEMLOCK, &previous_), "getrlimit");
  allow_unlimited_locking(false);
}

void ScopedLockLimit::set(uint64_t bytes) const {
  const rlimit limit{.rlim_cur = bytes, .rlim_max = previous_.rlim_max};
  check(setrlimit(RLIMIT_MEMLOCK, &limit), "setrlimit");
}

ScopedLockLimit::~ScopedLockLimit() {
  allow_unlimited_locking(true);
  setrlimit(RLIMIT_MEMLOCK, &previous_);
}

uint64_t pinned_bytes() { return status_number("/proc/self", "VmPin") << 10; }

}  // namespace verbshim::test
