#include "emul/srq/staging_budget.h"

#include <linux/capability.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "emul/device/device.h"

namespace verbshim {
namespace {

constexpr uint64_t kSmallBudget = 256 << 20;
constexpr uint64_t kLargeBudget = 1 << 30;
constexpr ino_t kInitialUserNamespace = 0xeffffffd;

struct Totals {
  std::atomic<uint64_t> floors{0};
  std::atomic<uint64_t> extra{0};
  std::atomic<uint64_t> members{0};
  std::atomic<uint64_t> pinned{0};
};

Totals& totals() {
  static constinit Totals process;
  // A forked child inherits none of the staged memory, and never destroys its parent's objects.
  [[maybe_unused]] static const int installed = pthread_atfork(nullptr, nullptr, [] {
    process.floors = process.extra = process.members = process.pinned = 0;
  });
  return process;
}

// What follows `key` on the first line of the file that holds it; empty if none does.
std::string text_after(const std::string& path, std::string_view key) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(fopen(path.c_str(), "re"), fclose);
  std::array<char, 1024> buffer{};
  while (file && fgets(buffer.data(), buffer.size(), file.get()) != nullptr) {
    std::string_view line(buffer.data());
    line = line.substr(0, line.find('\n'));
    const size_t at = line.find(key);
    if (at != std::string_view::npos) return std::string(line.substr(at + key.size()));
  }
  return {};
}

uint64_t number_after(const std::string& path, std::string_view key) {
  return strtoull(text_after(path, key).c_str(), nullptr, 10);
}

// The lowest limit from the process's group up to the root, in either version of control groups.
uint64_t control_group_limit() {
  std::string group = text_after("/proc/self/cgroup", ":memory:");
  const bool unified = group.empty();
  if (unified) group = text_after("/proc/self/cgroup", "0::");
  uint64_t lowest = UINT64_MAX;
  for (size_t end = group.size(); end != std::string::npos; end = group.rfind('/')) {
    group.resize(end);
    const uint64_t limit =
        number_after(unified ? "/sys/fs/cgroup" + group + "/memory.max"
                             : "/sys/fs/cgroup/memory" + group + "/memory.limit_in_bytes",
                     "");
    if (limit != 0) lowest = std::min(lowest, limit);
  }
  return lowest;
}

// The kernel honours the capability only outside user namespaces.
bool may_lock_without_limit() {
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3, .pid = 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
  struct stat users {};
  return syscall(SYS_capget, &header, sets.data()) == 0 &&
         (sets[0].effective & CAP_TO_MASK(CAP_IPC_LOCK)) != 0 &&
         stat("/proc/self/ns/user", &users) == 0 && users.st_ino == kInitialUserNamespace;
}

}  // namespace

MemoryFacts MemoryFacts::measure() {
  const int saved_errno = errno;
  struct sysinfo machine {};
  sysinfo(&machine);
  const uint64_t staged = staged_bytes();
  MemoryFacts facts;
  facts.total = std::min(uint64_t{machine.totalram} * machine.mem_unit, control_group_limit());
  facts.available = staged + std::max(number_after("/proc/meminfo", "MemAvailable:") << 10,
                                      uint64_t{machine.freeram} * machine.mem_unit);
  facts.cpus = std::max(sysconf(_SC_NPROCESSORS_ONLN), 1L);
  if (lockable_bytes() != UINT64_MAX && !may_lock_without_limit()) {
    facts.lockable = lockable_bytes();
    const uint64_t locked = number_after("/proc/self/status", "VmPin:") << 10;
    facts.locked_by_others = locked - std::min(locked, staged);
  }
  errno = saved_errno;
  return facts;
}

StagingLimits staging_limits(const MemoryFacts& facts, std::optional<uint64_t> setting) {
  // A job may run one process on every CPU, and each stages for itself.
  const uint64_t per_cpu = facts.total / (2 * std::max<uint64_t>(facts.cpus, 2));
  const uint64_t machine =
      std::min(std::max(per_cpu, std::min(facts.total / 16, kSmallBudget)), facts.available / 4);
  // The program must still be able to register regions of its own.
  const uint64_t unlocked = facts.lockable - std::min(facts.lockable, facts.locked_by_others);
  const uint64_t lockable = std::min(facts.lockable / 4, unlocked / 2);
  const uint64_t budget = std::min(setting.value_or(std::min(machine, kLargeBudget)), lockable);
  return {.budget = budget, .full = std::max(budget, std::min(machine, lockable))};
}

void StagingClaim::set(const StagingClaims& claims) {
  const auto change = [](std::atomic<uint64_t>& total, uint64_t from, uint64_t to) {
    if (from != to) total.fetch_add(to - from, std::memory_order_relaxed);
  };
  Totals& all = totals();
  change(all.floors, own_.floors, claims.floors);
  change(all.extra, own_.extra, claims.extra);
  change(all.members, own_.members, claims.members);
  own_ = claims;
}

StagingClaims StagingClaim::total() {
  const Totals& all = totals();
  return {.floors = all.floors, .extra = all.extra, .members = all.members};
}

uint64_t staged_bytes() { return totals().pinned; }

void add_staged_bytes(int64_t change) { totals().pinned += static_cast<uint64_t>(change); }

}  // namespace verbshim
