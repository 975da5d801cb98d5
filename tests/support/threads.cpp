#include "tests/support/threads.h"

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

namespace verbshim::test {
namespace {

// A `status` file, read once. Its fields are empty if the thread has gone.
class Status {
 public:
  explicit Status(const std::string& directory) {
    std::ifstream file(directory + "/status");
    for (std::string line; std::getline(file, line);) text_ += line + "\n";
  }

  [[nodiscard]] std::string field(const std::string& name) const {
    const size_t found = text_.find("\n" + name + ":\t");
    if (found == std::string::npos) return {};
    const size_t start = found + name.size() + 3;
    return text_.substr(start, text_.find('\n', start) - start);
  }
  [[nodiscard]] uint64_t number(const std::string& name, int base = 10) const {
    return std::strtoull(field(name).c_str(), nullptr, base);
  }

 private:
  std::string text_ = "\n";
};

}  // namespace

uint64_t status_number(const std::string& directory, const std::string& name, int base) {
  return Status(directory).number(name, base);
}

std::vector<ThreadState> other_threads() {
  std::vector<ThreadState> threads;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/task")) {
    const pid_t id = std::stoi(entry.path().filename());
    if (id == gettid()) continue;
    const Status status(entry.path());
    threads.push_back({.id = id,
                       .name = status.field("Name"),
                       .sleeping = status.field("State").starts_with("S"),
                       .blocked_signals = status.number("SigBlk", 16),
                       .context_switches = status.number("voluntary_ctxt_switches") +
                                           status.number("nonvoluntary_ctxt_switches")});
  }
  return threads;
}

std::vector<ThreadState> plugin_threads() {
  std::vector<ThreadState> threads = other_threads();
  std::erase_if(threads, [](const ThreadState& thread) { return thread.name != "verbshim"; });
  return threads;
}

}  // namespace verbshim::test
