#include "tests/verbs/process.h"

#include <dirent.h>
#include <linux/capability.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <fstream>

#include "tests/support/wait.h"

namespace verbshim::test {
namespace {

// Empty if the thread has gone.
std::string status_field(const std::string& directory, const std::string& name) {
  std::ifstream status(directory + "/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(name + ":\t")) return line.substr(name.size() + 2);
  }
  return {};
}

uint64_t status_number(const std::string& directory, const std::string& name, int base = 10) {
  return std::strtoull(status_field(directory, name).c_str(), nullptr, base);
}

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

std::vector<ThreadState> plugin_threads() {
  std::vector<ThreadState> threads;
  const Handle<DIR, closedir> tasks(check(opendir("/proc/self/task"), "opendir"));
  while (const dirent* task = readdir(tasks.get())) {
    const std::string directory = std::string("/proc/self/task/") + task->d_name;
    if (task->d_name[0] == '.' || status_field(directory, "Name") != "verbshim") continue;
    threads.push_back({.blocked_signals = status_number(directory, "SigBlk", 16),
                       .context_switches = status_number(directory, "voluntary_ctxt_switches") +
                                           status_number(directory, "nonvoluntary_ctxt_switches"),
                       .sleeping = status_field(directory, "State").starts_with("S")});
  }
  return threads;
}

int run_in_child(const std::function<void()>& body) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child < 0) throw_error(errno, "fork");
  if (child == 0) {
    try {
      body();
    } catch (const std::exception& error) {
      std::fprintf(stderr, "child: %s\n", error.what());
      _exit(EXIT_FAILURE);
    }
    std::exit(EXIT_SUCCESS);
  }
  int status = 0;
  for (Deadline deadline; waitpid(child, &status, WNOHANG) == 0;) {
    if (!deadline.wait()) kill(child, SIGKILL);
  }
  return status;
}

}  // namespace verbshim::test
