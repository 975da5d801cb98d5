#include "common/thread_placement.h"

#include <dirent.h>
#include <sched.h>
#include <sys/syscall.h>

#include <array>
#include <cstring>
#include <memory>
#include <vector>

#include "common/descriptor.h"
#include "common/lock.h"
#include "common/log.h"

namespace verbshim {
namespace {

static_assert(CpuSet().size() <= CPU_SETSIZE);

constinit ThreadPlacement chosen_placement;  // process_lock() guards it.

// Empty if the thread has gone, or the machine has more CPUs than a set holds.
CpuSet cpus_of(pid_t thread) {
  cpu_set_t mask{};
  CpuSet cpus;
  if (sched_getaffinity(thread, sizeof(mask), &mask) != 0) return cpus;
  for (size_t cpu = 0; cpu < cpus.size(); ++cpu) cpus[cpu] = CPU_ISSET(cpu, &mask);
  return cpus;
}

bool is_running(const std::string& thread) {
  const std::string path = "/proc/self/task/" + thread + "/stat";
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC), std::nothrow);
  // The line starts "ID (NAME) STATE", and only the name can hold a parenthesis.
  std::array<char, 128> text{};
  if (!file || read(file.get(), text.data(), text.size() - 1) <= 0) return false;
  const char* name_end = strrchr(text.data(), ')');
  return name_end != nullptr && std::string_view(name_end).starts_with(") R");
}

std::vector<ProgramThread> program_threads() {
  std::vector<ProgramThread> threads;
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir("/proc/self/task"), closedir);
  while (const dirent* entry = folder ? readdir(folder.get()) : nullptr) {
    const auto id = static_cast<pid_t>(strtol(entry->d_name, nullptr, 10));
    // With the /proc of another PID namespace, these numbers would name strangers.
    if (id <= 0 || syscall(SYS_tgkill, getpid(), id, 0) != 0) continue;
    const CpuSet allowed = cpus_of(id);
    threads.push_back({allowed, allowed.count() == 1 && is_running(entry->d_name)});
  }
  return threads;
}

// Returns an errno.
int move_thread(pthread_t thread, const CpuSet& cpus) {
  cpu_set_t mask{};
  for (size_t cpu = 0; cpu < cpus.size(); ++cpu) {
    if (cpus[cpu]) CPU_SET(cpu, &mask);
  }
  return pthread_setaffinity_np(thread, sizeof(mask), &mask);
}

void place_automatically(pthread_t thread) {
  const CpuSet own = cpus_of(0);
  if (own.count() != 1) return;
  const CpuSet cpus = choose_cpus(own, program_threads());
  if (cpus != own && move_thread(thread, cpus) == 0) return;
  log(LogLevel::info,
      "the background thread shares its one CPU with the program; thread_cpus can move it");
}

}  // namespace

CpuSet choose_cpus(const CpuSet& own, std::span<const ProgramThread> threads) {
  // With a choice of CPUs, the scheduler finds a free one.
  if (own.count() != 1) return own;
  CpuSet allowed;
  CpuSet pinned = own;
  CpuSet busy = own;
  for (const ProgramThread& thread : threads) {
    allowed |= thread.allowed;
    if (thread.allowed.count() != 1) continue;
    pinned |= thread.allowed;
    if (thread.is_running) busy |= thread.allowed;
  }
  // A pinned thread that sleeps now may be a poller that has not begun.
  for (const CpuSet& avoided : {pinned, busy}) {
    if (const CpuSet left = allowed & ~avoided; left.any()) return left;
  }
  return own;
}

void set_thread_placement(const ThreadPlacement& placement) {
  const Guard guard(process_lock());
  chosen_placement = placement;
}

void place_thread(pthread_t thread) noexcept {
  const NoCancel no_cancel;
  const int saved_errno = errno;
  const ThreadPlacement placement = [] {
    const Guard guard(process_lock());
    return chosen_placement;
  }();
  if (placement.policy == ThreadPlacement::Policy::automatic) {
    // Without memory the thread stays where it is.
    attempt([&] { place_automatically(thread); });
  } else if (placement.policy == ThreadPlacement::Policy::listed) {
    if (const int error = move_thread(thread, placement.cpus)) {
      log(LogLevel::warn, "the background thread cannot move to thread_cpus: %s",
          error == EINVAL ? "none of them is online and in this process's cpuset"
                          : strerror(error));
    }
  }
  errno = saved_errno;
}

}  // namespace verbshim
