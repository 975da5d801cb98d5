#pragma once

#include <sys/types.h>

#include <functional>

namespace verbshim::test {

// Forks a child that runs `body` and ends through exit(0), with whatever `body` left open. If
// `body` throws, the child's status is 1. The child does not outlive the calling thread.
pid_t start_child(const std::function<void()>& body);

// As start_child(), and returns the child's wait status. A child that hangs is killed.
int run_in_child(const std::function<void()>& body);

}  // namespace verbshim::test
