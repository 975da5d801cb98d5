#pragma once

#include <sys/mman.h>
#include <sys/types.h>

#include <atomic>
#include <functional>
#include <new>

#include "tests/support/support.h"

namespace verbshim::test {

// A forked process that runs `body` and exits, with status 1 if it throws. The parent must not have
// opened a device. It is killed if it is still there when this object goes.
class Child {
 public:
  explicit Child(const std::function<void()>& body);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() { kill(); }

  [[nodiscard]] pid_t pid() const { return pid_; }
  // Waits for it to end.
  [[nodiscard]] bool succeeds();
  // These return once it has happened.
  void kill();
  void freeze() const;
  void thaw() const;

 private:
  pid_t pid_;
};

// For a child that has nothing more to do but hold its objects.
[[noreturn]] void sleep_until_killed();

// An object that children forked later share with their parent.
template <class T>
class Shared {
 public:
  Shared() : object_(new (map()) T{}) {}
  Shared(const Shared&) = delete;
  Shared& operator=(const Shared&) = delete;
  ~Shared() { munmap(object_, sizeof(T)); }

  T& operator*() const { return *object_; }
  T* operator->() const { return object_; }

 private:
  static void* map() {
    void* memory =
        mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw_error(errno, "mmap");
    return memory;
  }

  T* object_;
};

// A count of things that have happened, for shared memory.
class Milestone {
 public:
  void reach() { ++count_; }
  [[nodiscard]] bool is_reached(unsigned times = 1) const { return count_ >= times; }
  // Throws if that takes too long.
  void await(unsigned times = 1) const;

 private:
  std::atomic<unsigned> count_{0};
};

// A value that one process sets once and others wait for, for shared memory.
template <class T>
class Notice {
 public:
  void publish(const T& value) {
    value_ = value;
    published_.reach();
  }
  [[nodiscard]] const T& get() const {
    published_.await();
    return value_;
  }

 private:
  T value_{};
  Milestone published_;
};

}  // namespace verbshim::test
