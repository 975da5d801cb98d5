#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <atomic>
#include <memory>
#include <optional>
#include <unordered_map>

#include "common/descriptor.h"

namespace verbshim {

// The ranges of made-up numbers, above any that the devices without XRC give out.
inline constexpr uint32_t kFirstXrcSrq = 0x800000;
inline constexpr uint32_t kFirstXrcTarget = 0xc00000;
inline constexpr uint32_t kFirstXrcSender = 0xe00000;
inline constexpr uint32_t kEndOfXrcNumbers = 0xffff00;

// All that decides whether a receive queue pair takes a request. One word, so that a process that
// is killed leaves either the old or the new.
struct TargetState {
  static constexpr uint8_t kDestroyed = 15;

  uint64_t number : 24;
  uint64_t dest_qp_num : 24;
  uint64_t state : 4;
  uint64_t access : 4;
  uint64_t rnr_timer : 8;
};

// The receive queue pairs of one XRC domain, in memory that its processes share. A queue pair lives
// while some process holds a lock on its byte of the memory's file. Any process can write anything
// here, so what is read is never used as an index. Processes change a slot's state by
// compare-and-swap. The XrcDomain's lock guards this process's fields.
class TargetTable {
 public:
  struct Slot {
    std::atomic<TargetState> state;
    std::atomic<uint32_t> changes;   // Grows after each change of `state`.
    std::atomic<uint32_t> failures;  // How often it has entered the error state,
    std::atomic<uint32_t> cause;     // and the event that says why it last did.
    std::array<std::atomic<uint64_t>, 29> attr;
  };

  static Descriptor create_memory();
  explicit TargetTable(int memory);

  [[nodiscard]] Slot& slot(uint32_t number) const { return slots_.get()[number % kSlots]; }

  // Each of these takes a reference, which release() gives back.
  uint32_t create();
  void open(uint32_t number);
  void release(uint32_t number);

  [[nodiscard]] bool is_held_here(uint32_t number) const { return held_.contains(number % kSlots); }
  [[nodiscard]] bool is_alive(uint32_t number) const;

  [[nodiscard]] ibv_qp_attr attributes(uint32_t number) const;
  void modify(uint32_t number, uint8_t port_count, const ibv_qp_attr& attr, int mask);
  void fail_target(uint32_t number, ibv_event_type cause);

 private:
  static constexpr uint32_t kSlots = 1 << 16;
  struct Unmap {
    void operator()(Slot* slots) const;
  };

  bool try_lock(short type, uint32_t number);
  void store_attributes(uint32_t number, const ibv_qp_attr& attr);

  Descriptor locks_;
  std::unique_ptr<Slot, Unmap> slots_;
  std::unordered_map<uint32_t, unsigned> held_;  // References from here, by slot.
  uint32_t next_;
};

}  // namespace verbshim
