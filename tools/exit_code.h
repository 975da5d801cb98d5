#pragma once

namespace verbshim::tools {

enum ExitCode {
  kSuccess = 0,
  kFaultFound = 1,
  kBadUsage = 2,
  kNothingThere = 3,
  // Those of env(1), which keep clear of a program's own.
  kCannotPrepare = 125,
  kCannotExecute = 126,
  kNoSuchProgram = 127,
};

}  // namespace verbshim::tools
