#pragma once

#include <array>

#include "tools/verbs/test_bed.h"

namespace verbshim::tools {

struct Feature {
  const char* key;       // Of its setting.
  const char* forcing;   // The value that emulates it on any device.
  const char* evidence;  // In the line that the plugin logs, at level info, when it emulates it.
  // Makes and destroys the first object that a program would. Returns what else a user should
  // know, or nothing.
  std::string (*probe)(const Workbench& bench);
  // Sends and verifies messages, and says what it did.
  std::string (*test)(TestBed& bed);
  bool needs_both_ends = false;
};

extern const std::array<Feature, 8> kFeatures;

// There must be one with this key.
const Feature& feature_named(std::string_view key);

// Sets the environment so that this feature is forced on and the others are off. It may be null.
void emulate_only(const Feature* wanted);

// Tests with nothing to emulate, which tell the faults of device and network from the plugin's:
// one byte, every size, and every size on connections that are made as the pool makes them.
std::string test_reach(TestBed& bed);
std::string test_plain_rc(TestBed& bed);
std::string test_rdma_cm(TestBed& bed);

}  // namespace verbshim::tools
