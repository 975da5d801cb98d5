#pragma once

#include <array>

#include "tools/check/check.h"
#include "tools/loopback.h"

namespace verbshim::tools {

struct Feature {
  const char* key;       // Of its setting.
  const char* forcing;   // The value that emulates it on any device.
  const char* evidence;  // In the line that the plugin logs, at level info, when it emulates it.
  // Makes and destroys the first object that a program would. Returns what else a user should
  // know, or nothing.
  std::string (*probe)(const Workbench& bench);
  // Sends and verifies messages in loopback, and says what it did.
  std::string (*test)(const CheckRequest& where);
};

extern const std::array<Feature, 8> kFeatures;

// Sets the environment so that this feature is forced on and the others are off. It may be null.
void emulate_only(const Feature* wanted);

// The same test with nothing to emulate, which tells the device's faults from the plugin's.
std::string test_plain_rc(const CheckRequest& where);

}  // namespace verbshim::tools
