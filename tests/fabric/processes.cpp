#include "tests/fabric/processes.h"

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>

namespace verbshim::test {

Child::Child(const std::function<void()>& body) : pid_(start_child(body)) {}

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
