#include "common/settings/values.h"

#include <arpa/inet.h>

#include <boost/algorithm/string/case_conv.hpp>
#include <boost/algorithm/string/join.hpp>
#include <charconv>

namespace verbshim::settings {
namespace {

constexpr uint64_t kKibi = 1024;
constexpr uint64_t kMebi = kKibi * kKibi;
constexpr uint64_t kGibi = kMebi * kKibi;

constexpr auto kCountUnits = std::to_array<Unit>({{"", 1}});
constexpr auto kByteUnits = std::to_array<Unit>({{"G", kGibi},
                                                 {"GB", kGibi},
                                                 {"GiB", kGibi},
                                                 {"M", kMebi},
                                                 {"MB", kMebi},
                                                 {"MiB", kMebi},
                                                 {"K", kKibi},
                                                 {"KB", kKibi},
                                                 {"KiB", kKibi},
                                                 {"", 1},
                                                 {"B", 1}});
constexpr auto kTimeUnits = std::to_array<Unit>(
    {{"h", 3'600'000}, {"min", 60'000}, {"m", 60'000}, {"s", 1000}, {"sec", 1000}, {"ms", 1}});

constexpr std::array<uint8_t, 12> kMappedPrefix{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
constexpr unsigned kMappedBits = 96;
constexpr unsigned kAddressBits = 128;

// No peer has the unspecified address.
constexpr Subnet kNobody{.address = {}, .bits = kAddressBits};

std::optional<Subnet> parse_subnet(std::string_view text) {
  const size_t slash = text.find('/');
  const std::string address(text.substr(0, slash));
  Subnet subnet = kNobody;
  unsigned implied_bits = 0;
  if (inet_pton(AF_INET, address.c_str(), &subnet.address[kMappedPrefix.size()]) == 1) {
    std::copy(kMappedPrefix.begin(), kMappedPrefix.end(), subnet.address.begin());
    implied_bits = kMappedBits;
  } else if (inet_pton(AF_INET6, address.c_str(), subnet.address.data()) != 1) {
    return std::nullopt;
  }
  if (slash == std::string_view::npos) return subnet;
  const auto bits = parse_number(text.substr(slash + 1), kCount);
  if (!bits || *bits > kAddressBits - implied_bits) return std::nullopt;
  subnet.bits = implied_bits + static_cast<unsigned>(*bits);
  for (unsigned bit = subnet.bits; bit < kAddressBits; ++bit) {
    subnet.address[bit / 8] &= static_cast<uint8_t>(~(0x80U >> (bit % 8)));
  }
  return subnet;
}

std::string format_subnet(const Subnet& subnet) {
  if (subnet.address == kNobody.address && subnet.bits == kNobody.bits) return "none";
  const bool ipv4 = subnet.bits >= kMappedBits &&
                    std::equal(kMappedPrefix.begin(), kMappedPrefix.end(), subnet.address.begin());
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(ipv4 ? AF_INET : AF_INET6, &subnet.address[ipv4 ? kMappedPrefix.size() : 0],
            text.data(), text.size());
  return std::string(text.data()) + "/" + std::to_string(subnet.bits - (ipv4 ? kMappedBits : 0));
}

}  // namespace

constexpr Scale kCount{.noun = "a whole number", .units = kCountUnits, .hint = ""};
constexpr Scale kBytes{
    .noun = "a size", .units = kByteUnits, .hint = ", a whole number of bytes, K, M or G"};
constexpr Scale kMilliseconds{
    .noun = "a time", .units = kTimeUnits, .hint = ", a whole number with ms, s, min or h"};

std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n\f\v";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

// The host program's locale must not change what a file means.
std::string lower_case(std::string_view text) {
  return boost::to_lower_copy(std::string(text), std::locale::classic());
}

std::vector<std::string_view> split(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> words;
  for (size_t start = text.find_first_not_of(separators); start != std::string_view::npos;) {
    const size_t end = text.find_first_of(separators, start);
    words.push_back(text.substr(start, end - start));
    start = text.find_first_not_of(separators, end);
  }
  return words;
}

std::string list_of(std::span<const std::string_view> words) {
  std::string list;
  for (size_t i = 0; i < words.size(); ++i) {
    if (i > 0) list += i + 1 == words.size() ? " or " : ", ";
    list += words[i];
  }
  return list;
}

std::optional<uint64_t> parse_number(std::string_view text, const Scale& scale) {
  uint64_t number = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc()) return std::nullopt;
  const std::string_view suffix = trim(text.substr(rest - text.data()));
  if (number == 0 && suffix.empty()) return 0;
  for (const Unit& unit : scale.units) {
    if (lower_case(unit.suffix) == suffix && number <= UINT64_MAX / unit.factor) {
      return number * unit.factor;
    }
  }
  return std::nullopt;
}

std::string format_number(uint64_t value, const Scale& scale) {
  for (const Unit& unit : scale.units) {
    if (value != 0 && value % unit.factor == 0) {
      return std::to_string(value / unit.factor).append(unit.suffix);
    }
  }
  return "0";
}

std::optional<PortRange> parse_ports(std::string_view text) {
  const size_t dash = text.find('-');
  if (dash == std::string_view::npos) return std::nullopt;
  const auto first = parse_number(text.substr(0, dash), kCount);
  const auto last = parse_number(trim(text.substr(dash + 1)), kCount);
  if (!first || !last || *first == 0 || *first > *last || *last > UINT16_MAX) return std::nullopt;
  return PortRange{.first = static_cast<uint16_t>(*first), .last = static_cast<uint16_t>(*last)};
}

std::string format_ports(PortRange ports) {
  return std::to_string(ports.first) + "-" + std::to_string(ports.last);
}

std::optional<std::vector<Subnet>> parse_subnets(std::string_view text) {
  std::vector<Subnet> subnets;
  if (text == "any") return subnets;
  for (const std::string_view word : split(text, ", \t")) {
    const auto subnet = word == "none" ? kNobody : parse_subnet(word);
    if (!subnet) return std::nullopt;
    subnets.push_back(*subnet);
  }
  if (subnets.empty()) return std::nullopt;
  return subnets;
}

std::string format_subnets(const std::vector<Subnet>& subnets) {
  std::string text;
  for (const Subnet& subnet : subnets) {
    if (!text.empty()) text += ", ";
    text += format_subnet(subnet);
  }
  return text.empty() ? "any" : text;
}

std::optional<ThreadPlacement> parse_placement(std::string_view text) {
  using Policy = ThreadPlacement::Policy;
  if (text == "auto") return ThreadPlacement{Policy::automatic, {}};
  if (text == "inherit") return ThreadPlacement{Policy::inherit, {}};
  CpuSet cpus;
  for (const std::string_view range : split(text, ",")) {
    const size_t dash = range.find('-');
    const auto first = parse_number(trim(range.substr(0, dash)), kCount);
    const auto last =
        dash == std::string_view::npos ? first : parse_number(trim(range.substr(dash + 1)), kCount);
    if (!first || !last || *first > *last || *last >= cpus.size()) return std::nullopt;
    for (uint64_t cpu = *first; cpu <= *last; ++cpu) cpus.set(cpu);
  }
  if (cpus.none()) return std::nullopt;
  return ThreadPlacement{Policy::listed, cpus};
}

std::string format_placement(const ThreadPlacement& placement) {
  if (placement.policy == ThreadPlacement::Policy::automatic) return "auto";
  if (placement.policy == ThreadPlacement::Policy::inherit) return "inherit";
  const CpuSet& cpus = placement.cpus;
  std::vector<std::string> ranges;
  for (size_t cpu = 0; cpu < cpus.size(); ++cpu) {
    if (!cpus[cpu]) continue;
    const size_t first = cpu;
    while (cpu + 1 < cpus.size() && cpus[cpu + 1]) ++cpu;
    ranges.push_back(std::to_string(first));
    if (cpu != first) ranges.back().append("-").append(std::to_string(cpu));
  }
  return boost::join(ranges, ",");
}

std::optional<std::vector<std::string>> parse_devices(std::string_view text) {
  constexpr size_t kMaxName = 63;  // The kernel's IB_DEVICE_NAME_MAX, less the terminator.
  std::vector<std::string> devices;
  if (lower_case(text) == "none") return devices;
  for (const std::string_view name : split(text, ", \t\"'")) {
    const bool is_name = name.size() <= kMaxName && lower_case(name) != "none" &&
                         name.find_first_of("/;=") == std::string_view::npos;
    if (!is_name) return std::nullopt;
    if (std::ranges::find(devices, name) == devices.end()) devices.emplace_back(name);
    if (devices.size() > Options::kMaxStandbys) return std::nullopt;
  }
  if (devices.empty()) return std::nullopt;
  return devices;
}

std::string format_devices(const std::vector<std::string>& devices) {
  return devices.empty() ? "none" : boost::join(devices, ", ");
}

}  // namespace verbshim::settings
