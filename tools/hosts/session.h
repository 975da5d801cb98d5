#pragma once

#include "tools/hosts/control.h"
#include "tools/hosts/findings.h"

namespace verbshim::tools {

// One end of the tests between two hosts. Both ends make the same calls in the same order, so the
// other end can choose nothing but numbers and the address to which the tests' messages go.
class Session : public TestBed {
 public:
  Session(ControlConnection& control, bool serves, const PortChoice& chosen, Findings& findings);

  // Tells the other end about this one. False, with a problem, if they cannot run any test.
  bool introduce(Purpose purpose);

  // Runs `test` at both ends and records the trial. `feature` is emulated at each end that has the
  // plugin; a null one gives the bare device.
  const Trial& run(const std::string& name, const Feature* feature,
                   const std::function<std::string(TestBed&)>& test,
                   unsigned seconds = kChildSeconds);
  // The tests without which no other can tell anything.
  bool run_basic_tests();

  uint32_t exchange(uint32_t number) override;
  void check_other_end() override;

  [[nodiscard]] const Host& here() const { return *findings_.hosts[is_server ? 1 : 0]; }
  [[nodiscard]] const Host& there() const { return *findings_.hosts[is_server ? 0 : 1]; }

 private:
  Outcome run_here(const Feature* feature, const std::function<std::string(TestBed&)>& test,
                   unsigned seconds);
  Outcome await_outcome();

  ControlConnection& control_;
  Findings& findings_;
};

}  // namespace verbshim::tools
