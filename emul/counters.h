#pragma once

#include <atomic>
#include <cstdint>

namespace verbshim {

// A number with one writer at a time (the holder of its engine's lock) and readers in any process.
class Counter {
 public:
  void add(uint64_t amount = 1) noexcept { set(own() + amount); }
  void subtract(uint64_t amount = 1) noexcept { set(own() - amount); }
  void set(uint64_t value) noexcept { value_.store(value, std::memory_order_relaxed); }
  // Ordered before whatever the reader checks next.
  [[nodiscard]] uint64_t get() const noexcept { return value_.load(std::memory_order_acquire); }

 private:
  [[nodiscard]] uint64_t own() const noexcept { return value_.load(std::memory_order_relaxed); }

  std::atomic<uint64_t> value_{0};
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
};

// Where engines keep their counters. Thread-safe, and never called on the data path.
class CounterStore {
 public:
  // Zeroed counters for one engine on `device`. Throws only std::bad_alloc.
  virtual Counters& acquire(const char* device) = 0;
  virtual void release(Counters& counters) noexcept = 0;

 protected:
  ~CounterStore() = default;
};

}  // namespace verbshim
