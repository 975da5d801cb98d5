#pragma once

#include <cstddef>

#include "common/settings/catalog.h"

namespace verbshim::settings {

inline constexpr size_t kMaxFileBytes = size_t{64} * 1024;
// inih would cut a longer line or section heading short without saying so.
inline constexpr size_t kMaxLineLength = 190;
inline constexpr size_t kMaxHeadingLength = 49;

struct Problem {
  LogLevel level;
  std::string message;
};

// Shell patterns for the programs and devices that a section is for. An empty one stands for all.
struct Scope {
  std::string program;
  std::string device;

  bool operator==(const Scope&) const = default;
};

// A valid value for a setting, and where it was given.
struct Assignment {
  const Setting* setting;
  std::string value;
  Scope scope;
  std::string origin;
  bool outranks_sections = false;  // It wins over all else from the same source.
};

// What the file and the environment hold.
struct Findings {
  std::vector<Assignment> assignments;
  std::vector<Problem> problems;

  // Keeps `assignment` if its value is valid, and refuses it otherwise.
  void add(Assignment assignment);
  void refuse(Assignment assignment, const std::string& reason);
  void report(const std::string& origin, const std::string& message,
              LogLevel level = LogLevel::error);
  // Reports a mistake that may hide a restriction, and takes pool_allow as none in `scope`. With no
  // scope, that holds everywhere.
  void close_pool(const std::optional<Scope>& scope, const std::string& origin,
                  const std::string& reason);

 private:
  void fall_back(Assignment assignment, const std::string& message);

  bool has_fallen_back_ = false;
};

void parse_settings(std::string_view text, const std::string& path, Findings& findings);
void read_settings_file(const std::string& path, bool must_exist, Findings& findings);

}  // namespace verbshim::settings
