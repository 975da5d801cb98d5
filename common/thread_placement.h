#pragma once

#include <pthread.h>

#include <bitset>
#include <span>

namespace verbshim {

using CpuSet = std::bitset<1024>;  // As many as a cpu_set_t holds.

// The CPUs on which the plugin's threads run.
struct ThreadPlacement {
  enum class Policy { automatic, inherit, listed };

  Policy policy = Policy::automatic;
  CpuSet cpus;  // Those that are listed.
};

// One of the program's threads.
struct ProgramThread {
  CpuSet allowed;
  bool is_running;
};

// The automatic choice for a thread whose starter may run on `own`. It never leaves the CPUs of the
// program's own threads, since a launcher may have given the others to other processes.
CpuSet choose_cpus(const CpuSet& own, std::span<const ProgramThread> threads);

// Both are thread-safe. A placement holds for the threads that are placed after it was set.
void set_thread_placement(const ThreadPlacement& placement);
// For a thread that the caller has just started. The threads that this one starts follow it.
void place_thread(pthread_t thread) noexcept;

}  // namespace verbshim
