#pragma once

#include <span>
#include <string>
#include <string_view>

#include "common/log.h"
#include "common/options.h"
#include "common/thread_placement.h"

namespace verbshim::settings {

struct Values : Options {
  LogLevel log = LogLevel::warn;
  LogTarget log_to = LogTarget::standard_error;
  ThreadPlacement thread_cpus;
};

// How one setting's value is read and written.
struct Codec {
  // Returns false, and changes nothing, if the text is not a valid value.
  bool (*parse)(std::string_view text, Values& values);
  std::string (*format)(const Values& values);
  std::string (*choices)();
  bool keeps_case = false;  // Otherwise `parse` gets lower-case text.
};

struct Setting {
  std::string_view key;
  std::string_view help;
  Codec codec;
  // Stands in for a wrong value, where ignoring it would open what it was meant to close.
  std::string_view safe_value = {};
};

// Every setting, in the order of the manual.
std::span<const Setting> catalog();

// Ignores case, and takes '-' for '_'. Null if there is no such setting.
const Setting* find_setting(std::string_view key);

// VERBSHIM_<KEY>
std::string variable_of(const Setting& setting);

// Sets a value as it was typed: in any case, with or without quotes. False if it is not valid.
bool assign(const Setting& setting, std::string_view text, Values& values);

}  // namespace verbshim::settings
