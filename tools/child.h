#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace verbshim::tools {

using Words = std::vector<std::string>;

inline constexpr unsigned kChildSeconds = 60;

struct ChildResult {
  Words answer;
  std::string error;  // What the job threw, or how the child died. Empty if all went well.
  bool timed_out = false;
  Words log;  // The lines that it wrote.

  [[nodiscard]] bool logged(std::string_view text) const;
};

// Runs `job` in a process of its own, with a time limit. Every use of libibverbs goes through
// here: it loads providers once per process, and a driver that crashes or hangs must be reported.
ChildResult in_child(const std::function<Words()>& job, unsigned seconds = kChildSeconds);

// Empty if the file cannot be read.
std::string contents(const std::string& path);

// Throws std::system_error: "<what>: <text of error>".
[[noreturn]] void fail(const std::string& what, int error);

}  // namespace verbshim::tools
