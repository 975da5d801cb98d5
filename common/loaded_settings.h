#pragma once

#include <string>
#include <vector>

namespace verbshim {

// The settings as a process found them when it last opened one device.
struct LoadedSettings {
  struct Entry {
    std::string key;
    std::string value;
    std::string origin;

    bool operator==(const Entry&) const = default;
  };

  std::string device;
  std::string file;
  std::vector<Entry> settings;
  std::vector<std::string> problems;

  bool operator==(const LoadedSettings&) const = default;
};

// Shows them to `verbshim status --pid`. Returns whether they replace other settings of the same
// device. Thread-safe, and takes only leaf locks.
bool publish_settings(const LoadedSettings& loaded);

}  // namespace verbshim
