#pragma once

#include <array>
#include <atomic>

#include "common/counters.h"

// The anonymous memory file in which a process shows its counters to `verbshim stats`.
namespace verbshim {

inline constexpr const char* kCounterFileName = "verbshim-counters";

struct CounterField {
  const char* name;
  const char* heading;
  Counter Counters::*member;
  bool is_total;  // Otherwise a level, which ends with its engine.
};

inline constexpr auto kCounterFields = std::to_array<CounterField>({
    {"messages_received", "received", &Counters::messages_received, true},
    {"messages_sent", "sent", &Counters::messages_sent, true},
    {"bytes_copied", "copied", &Counters::bytes_copied, true},
    {"srq_empty", "srq_empty", &Counters::srq_empty, true},
    {"pinned_bytes", "pinned", &Counters::pinned_bytes, false},
    {"connections", "connections", &Counters::connections, false},
    {"connects", "connects", &Counters::connects, true},
    {"evictions", "evictions", &Counters::evictions, true},
    {"resends", "resends", &Counters::resends, true},
    {"path_moves", "moves", &Counters::path_moves, true},
});

// The start of the file, which in version 1 was all of it. There the later counters were padding.
struct CounterTable {
  static constexpr uint64_t kMagic = 0x6d69687362726576;  // "verbshim"
  static constexpr uint32_t kVersion = 2;                 // Raise it with any change of layout.
  static constexpr size_t kDevices = 64;
  static constexpr size_t kEngines = 4096;

  struct Device {
    std::array<std::atomic<char>, 64> name;
    Counters retired;  // The totals of engines that are gone.
  };

  std::atomic<uint64_t> magic;
  std::atomic<uint32_t> version;
  // The one process that writes makes this odd, under a lock of its own, while anything but a live
  // engine's counters changes. A reader that sees it odd or changed tries again.
  std::atomic<uint32_t> generation;
  // Live engines that found no room here.
  std::atomic<uint32_t> unlisted;
  // For each engine, one more than its device's index; zero if the entry is free.
  std::array<std::atomic<uint8_t>, kEngines> owners;
  std::array<Device, kDevices> devices;
  std::array<Counters, kEngines> engines;
};

struct PathTable {
  static constexpr size_t kPaths = 1024;

  struct Entry {
    uint64_t owner;         // Tells one engine's entries from another's.
    uint64_t owner_device;  // An index of CounterTable::devices.
    std::array<uint8_t, 16> peer;
    std::array<uint8_t, 16> remote;
    std::array<char, 64> device;
  };

  std::atomic<uint32_t> count;
  std::atomic<uint32_t> unlisted;  // Paths that found no room here.
  std::array<Entry, kPaths> entries;
};

// All zeros is a valid empty state, so only the pages in use take memory.
struct CounterFile : CounterTable {
  PathTable paths;
};

}  // namespace verbshim
