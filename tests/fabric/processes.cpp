#include "tests/fabric/processes.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>

namespace verbshim::test {
namespace {

pid_t fork_with_empty_buffers() {
  check(std::fflush(nullptr), "fflush");
  const pid_t pid = fork();
  if (pid < 0) throw_error(errno, "fork");
  return pid;
}

}  // namespace

Child::Child(const std::function<void()>& body) : pid_(fork_with_empty_buffers()) {
  if (pid_ != 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    body();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "process %d: %s\n", getpid(), error.what());
    _exit(EXIT_FAILURE);
  }
  std::exit(EXIT_SUCCESS);
}

bool Child::succeeds() {
  int status = 0;
  if (waitpid(pid_, &status, 0) < 0) throw_error(errno, "waitpid");
  if (WIFSIGNALED(status)) std::fprintf(stderr, "process %d: signal %d\n", pid_, WTERMSIG(status));
  pid_ = 0;
  return status == 0;
}

void Child::kill() {
  if (pid_ == 0) return;
  ::kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
  pid_ = 0;
}

void Child::freeze() const {
  check(::kill(pid_, SIGSTOP), "kill");
  siginfo_t change{};
  check(waitid(P_PID, pid_, &change, WSTOPPED | WEXITED | WNOWAIT), "waitid");
}

void Child::thaw() const { check(::kill(pid_, SIGCONT), "kill"); }

void sleep_until_killed() {
  for (;;) pause();
}

void Milestone::await(unsigned times) const {
  constexpr int kNapMs = 40;
  for (Deadline deadline(6 * kPatienceMs); !is_reached(times); deadline.pause("another process")) {
    sleep_ms(kNapMs);
  }
}

}  // namespace verbshim::test
