#pragma once

#include <optional>

#include "common/scope.h"
#include "emul/srq/depth_policy.h"

// The one budget that all receive queues of a process share. Its totals are atomic.
namespace verbshim {

// What the system allows this process. Sizes are in bytes.
struct MemoryFacts {
  uint64_t total = 0;      // The machine's memory, or its control group's if that is less.
  uint64_t available = 0;  // Of the machine's, with what is staged already.
  uint64_t cpus = 1;
  uint64_t lockable = UINT64_MAX;  // The locked-memory limit, if it binds.
  uint64_t locked_by_others = 0;   // What counts against that limit, except staging.

  // Reads /proc and /sys, so the caller holds no data-path lock.
  static MemoryFacts measure();
};

// `setting` is srq_budget, or empty for auto.
StagingLimits staging_limits(const MemoryFacts& facts, std::optional<uint64_t> setting);

// One owner's part of the process's totals, which it gives up when it is destroyed. Its owner's
// lock guards it.
class StagingClaim : NonCopyable {
 public:
  StagingClaim() = default;
  ~StagingClaim() { set({}); }

  void set(const StagingClaims& claims);
  [[nodiscard]] const StagingClaims& get() const { return own_; }
  static StagingClaims total();

 private:
  StagingClaims own_;
};

// What is really pinned. It can exceed the claims, since memory is freed by whole registrations.
uint64_t staged_bytes();
void add_staged_bytes(int64_t change);

}  // namespace verbshim
