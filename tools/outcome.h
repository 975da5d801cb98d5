#pragma once

#include "tools/features.h"
#include "tools/reports.h"

namespace verbshim::tools {

enum class Verdict {
  passed,
  failed,
  no_answer,
  no_route,
  no_locked_memory,
  abandoned,  // The other end failed first.
};

// How a test ended in one process.
struct Outcome {
  Verdict verdict = Verdict::failed;
  std::string detail;
  Words log;  // What the libraries wrote, if it failed.

  [[nodiscard]] bool passed() const { return verdict == Verdict::passed; }
};

// Runs `test` in a child, with `feature` emulated by `plugin`. A null one gives the bare device.
Outcome run_test(const Feature* feature, const std::string& plugin,
                 const std::function<std::string()>& test, unsigned seconds = kChildSeconds);

inline constexpr const char* kRaiseLockedMemory =
    "Raise it: ulimit -l in a shell, memlock in /etc/security/limits.conf, LimitMEMLOCK= in a "
    "service, or --ulimit memlock=-1 for a container.";

}  // namespace verbshim::tools
