#include "tests/support/fork.h"

#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>

#include "tests/support/threads.h"
#include "tests/support/wait.h"

namespace verbshim::test {
namespace {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif

pid_t fork_now() {
  check(std::fflush(nullptr), "fflush");
  const pid_t child = fork();
  if (child < 0) throw_error(errno, "fork");
  if (child == 0) prctl(PR_SET_PDEATHSIG, SIGKILL);
  return child;
}

// GCC 12's sanitizers are not fork-safe. If another thread is at work, the child may inherit their
// allocator locked, and what only that thread's stack points to counts as leaked. So the child
// waits until the parent has seen that every other thread slept through the fork.
pid_t fork_while_others_sleep() {
  const int go = eventfd(0, EFD_CLOEXEC);
  if (go < 0) throw_error(errno, "eventfd");
  for (Deadline deadline;; deadline.pause("the other threads to sleep")) {
    const std::vector<ThreadState> before = other_threads();
    if (!std::ranges::all_of(before, &ThreadState::sleeping)) continue;
    const pid_t child = fork_now();
    if (child != 0 && other_threads() != before) {
      kill(child, SIGKILL);
      waitpid(child, nullptr, 0);
      continue;
    }
    eventfd_t count = 1;
    check(child == 0 ? eventfd_read(go, &count) : eventfd_write(go, count), "releasing the child");
    close(go);
    return child;
  }
}

}  // namespace

pid_t start_child(const std::function<void()>& body) {
  const pid_t child = kSanitized ? fork_while_others_sleep() : fork_now();
  if (child != 0) return child;
  try {
    body();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "process %d: %s\n", getpid(), error.what());
    _exit(EXIT_FAILURE);
  }
  std::exit(EXIT_SUCCESS);
}

int run_in_child(const std::function<void()>& body) {
  const pid_t child = start_child(body);
  int status = -1;
  // Longer than the child's own waits, which say what they waited for.
  for (Deadline deadline(3 * kPatienceMs); waitpid(child, &status, WNOHANG) == 0;) {
    if (!deadline.wait()) kill(child, SIGKILL);
  }
  return status;
}

}  // namespace verbshim::test
