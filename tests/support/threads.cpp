#include "tests/support/threads.h"

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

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

}  // namespace

uint64_t status_number(const std::string& directory, const std::string& name, int base) {
  return std::strtoull(status_field(directory, name).c_str(), nullptr, base);
}

std::vector<ThreadState> other_threads() {
  std::vector<ThreadState> threads;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/task")) {
    const std::string directory = entry.path();
    const pid_t id = std::stoi(entry.path().filename());
    if (id == gettid()) continue;
    threads.push_back({.id = id,
                       .name = status_field(directory, "Name"),
                       .sleeping = status_field(directory, "State").starts_with("S"),
                       .blocked_signals = status_number(directory, "SigBlk", 16),
                       .context_switches = status_number(directory, "voluntary_ctxt_switches") +
                                           status_number(directory, "nonvoluntary_ctxt_switches")});
  }
  return threads;
}

std::vector<ThreadState> plugin_threads() {
  std::vector<ThreadState> threads = other_threads();
  std::erase_if(threads, [](const ThreadState& thread) { return thread.name != "verbshim"; });
  return threads;
}

}  // namespace verbshim::test
