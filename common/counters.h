#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>

namespace verbshim {

// A number that its engine's lock guards, and that other processes read with no lock. Adding is a
// plain write of an aligned word: as a relaxed atomic it would take three instructions, not one.
class Counter {
 public:
  void add(uint64_t amount = 1) noexcept { value_ += amount; }
  void subtract(uint64_t amount = 1) noexcept { value_ -= amount; }
  void set(uint64_t value) noexcept { __atomic_store_n(&value_, value, __ATOMIC_RELAXED); }
  // Under the lock.
  [[nodiscard]] uint64_t own() const noexcept { return value_; }
  // Ordered before whatever the reader checks next.
  [[nodiscard]] uint64_t get() const noexcept { return __atomic_load_n(&value_, __ATOMIC_ACQUIRE); }

 private:
  uint64_t value_ = 0;
};

// What one engine (a receive queue or a pool) has done.
struct alignas(64) Counters {
  Counter messages_received;
  Counter messages_sent;
  Counter bytes_copied;
  Counter srq_empty;     // Messages that found no receive posted.
  Counter pinned_bytes;  // Now, not in total.
  Counter connections;   // Now, not in total.
  Counter connects;
  Counter evictions;
  Counter resends;
  Counter path_moves;        // Moves of a peer host to another path.
  Counter members;           // Queue pairs on an SRQ now.
  Counter staged_depth;      // The sum of their depths.
  Counter rationed_members;  // Those whose depth memory keeps below what the SRQ could fill.
  Counter ran_dry;           // Times that one of those was seen with all its buffers filled.
};

// The path by which a pool now reaches one peer. IPv4 addresses are in their mapped form.
struct PeerPath {
  std::array<uint8_t, 16> peer;    // The GID by which the program knows the peer.
  std::array<uint8_t, 16> remote;  // The peer's GID on this path.
  std::string device;              // The local device on this path.
};

// Zeroed counters for one engine on `device`, where `verbshim stats` finds them. Both calls are
// thread-safe, and never made on the data path.
Counters& acquire_counters(const char* device);
void release_counters(Counters& counters) noexcept;

// Replaces all the paths that `verbshim stats` shows for `owner`, until it is released.
// Thread-safe, takes only leaf locks, and is never called on the steady data path.
void publish_paths(const Counters& owner, std::span<const PeerPath> paths) noexcept;

}  // namespace verbshim
