#pragma once

#include <chrono>

namespace verbshim::test {

// While this exists, the plugin's time stands still until the test moves it. It must be made before
// the verbs objects, and outlive them.
class ManualClock {
 public:
  ManualClock();
  ManualClock(const ManualClock&) = delete;
  ManualClock& operator=(const ManualClock&) = delete;
  ~ManualClock();  // NOLINT(bugprone-exception-escape): a failure should end the tests.

  // Both return once the plugin's background thread, if there is one, has nothing that is due.
  void advance(std::chrono::nanoseconds span) const;
  void settle() const { advance({}); }
};

}  // namespace verbshim::test
