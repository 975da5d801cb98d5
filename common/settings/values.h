#pragma once

#include <span>
#include <string>
#include <string_view>

#include "common/options.h"
#include "common/thread_placement.h"

// The text form of each kind of value. Parsers take lower-case text with no space around it.
namespace verbshim::settings {

std::string_view trim(std::string_view text);
std::string lower_case(std::string_view text);
std::vector<std::string_view> split(std::string_view text, std::string_view separators);
// "a, b or c"
std::string list_of(std::span<const std::string_view> words);

struct Unit {
  std::string_view suffix;
  uint64_t factor;
};

// A kind of number. Of the units with the same factor, the first is the one that is printed.
struct Scale {
  std::string_view noun;
  std::span<const Unit> units;
  std::string_view hint;
};

extern const Scale kCount;
extern const Scale kBytes;
extern const Scale kMilliseconds;

std::optional<uint64_t> parse_number(std::string_view text, const Scale& scale);
std::string format_number(uint64_t value, const Scale& scale);

std::optional<PortRange> parse_ports(std::string_view text);
std::string format_ports(PortRange ports);

std::optional<std::vector<Subnet>> parse_subnets(std::string_view text);
std::string format_subnets(const std::vector<Subnet>& subnets);

std::optional<ThreadPlacement> parse_placement(std::string_view text);
std::string format_placement(const ThreadPlacement& placement);

// Takes text in any case, and keeps the case of the names.
std::optional<std::vector<std::string>> parse_devices(std::string_view text);
std::string format_devices(const std::vector<std::string>& devices);

}  // namespace verbshim::settings
