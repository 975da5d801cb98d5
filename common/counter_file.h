#pragma once

#include <array>
#include <atomic>

#include "common/counters.h"

// The anonymous memory file in which a process shows its counters and settings to the command.
namespace verbshim {

inline constexpr const char* kCounterFileName = "verbshim-counters";

struct CounterField {
  const char* name;
  const char* heading;
  Counter Counters::*member;
  bool is_total;           // Otherwise a level, which ends with its engine.
  uint32_t since_version;  // Of the file.
};

inline constexpr auto kCounterFields = std::to_array<CounterField>({
    {"messages_received", "received", &Counters::messages_received, true, 1},
    {"messages_sent", "sent", &Counters::messages_sent, true, 1},
    {"bytes_copied", "copied", &Counters::bytes_copied, true, 1},
    {"srq_empty", "srq_empty", &Counters::srq_empty, true, 1},
    {"pinned_bytes", "pinned", &Counters::pinned_bytes, false, 1},
    {"connections", "connections", &Counters::connections, false, 1},
    {"connects", "connects", &Counters::connects, true, 1},
    {"evictions", "evictions", &Counters::evictions, true, 1},
    {"resends", "resends", &Counters::resends, true, 1},
    {"path_moves", "moves", &Counters::path_moves, true, 2},
    {"members", "members", &Counters::members, false, 2},
    {"staged_depth", "staged", &Counters::staged_depth, false, 2},
    {"rationed_members", "rationed", &Counters::rationed_members, false, 2},
    {"ran_dry", "dry", &Counters::ran_dry, true, 2},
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

// Records of strings, each of which ends with a NUL. The first string of a record is its tag.
struct SettingsTable {
  static constexpr const char* kDevice = "device";  // Its name and the file. The others follow it.
  static constexpr const char* kSetting = "setting";  // The key, the value and the origin.
  static constexpr const char* kProblem = "problem";  // The message.

  std::atomic<uint32_t> length;
  std::atomic<uint32_t> unlisted;  // Devices that found no room here.
  std::array<char, size_t{128} * 1024> text;
};

// All zeros is a valid empty state, so only the pages in use take memory.
struct CounterFile : CounterTable {
  PathTable paths;
  SettingsTable settings;
};

}  // namespace verbshim
