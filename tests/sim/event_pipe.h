#pragma once

#include <cstddef>
#include <cstdint>

namespace sim {

// A descriptor that yields events in the kernel's format. Each record starts with its object.
class EventPipe {
 public:
  explicit EventPipe(size_t record_size) : record_size_(record_size) {}
  EventPipe(const EventPipe&) = delete;
  EventPipe& operator=(const EventPipe&) = delete;
  ~EventPipe();

  // The reading end, which the caller owns, or -1.
  int open();
  // The same with a pseudo-terminal, whose reads fail with EIO after hang_up().
  int open_terminal();
  void hang_up();
  void write(const void* record) const;
  // Takes back the events of `object` that nobody has read, and returns their number.
  uint32_t withdraw(const void* object) const;

 private:
  size_t record_size_;
  int writer_ = -1;
  int terminal_ = -1;  // Its reading end, which the caller owns.
};

// For a use of the device that would corrupt or crash a real provider.
[[noreturn]] void die(const char* why);

}  // namespace sim
