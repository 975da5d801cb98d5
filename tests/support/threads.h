#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <vector>

// What the kernel shows of this process's threads.
namespace verbshim::test {

struct ThreadState {
  pid_t id;
  std::string name;
  bool sleeping;
  uint64_t blocked_signals;  // Bit n - 1 stands for signal n.
  uint64_t context_switches;

  bool operator==(const ThreadState&) const = default;
};

// All but the calling thread.
std::vector<ThreadState> other_threads();
std::vector<ThreadState> plugin_threads();

// A number from the `status` file in a folder of /proc, or 0 if its thread has gone.
uint64_t status_number(const std::string& directory, const std::string& name, int base = 10);

}  // namespace verbshim::test
