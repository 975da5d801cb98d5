#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace verbshim {

enum class Emulation { automatic, always, off };
enum class RdMode { off, prefer, require };
enum class RdCompletions { ordered, per_peer };
enum class SrqDepth { adaptive, full };

struct PortRange {
  uint16_t first;
  uint16_t last;
};

// An IPv6 prefix. IPv4 is held in its mapped form, so 10.0.0.0/8 has 104 bits.
struct Subnet {
  std::array<uint8_t, 16> address;
  unsigned bits;
};

// The settings as they apply to one program on one device. The initialisers are the defaults.
struct Options {
  static constexpr size_t kMaxStandbys = 3;

  Emulation srq = Emulation::automatic;
  Emulation xrc = Emulation::automatic;
  RdMode rd = RdMode::off;
  Emulation cq_ex = Emulation::automatic;
  Emulation qp_ex = Emulation::automatic;
  Emulation cq_resize = Emulation::automatic;
  Emulation inline_data = Emulation::automatic;
  Emulation query_qp = Emulation::automatic;

  uint64_t srq_min_buffer = 256;
  std::optional<uint64_t> srq_budget;  // Empty for auto.
  SrqDepth srq_depth = SrqDepth::adaptive;
  uint64_t srq_full_budget = uint64_t{1} << 30;
  Emulation srq_lend = Emulation::automatic;
  uint64_t srq_lend_min = uint64_t{128} << 10;

  uint32_t pool_size = 64;
  PortRange pool_ports = {.first = 20480, .last = 28671};
  std::vector<Subnet> pool_allow;  // Empty admits every address.
  // Distinct device names, in the order and the letter case in which they were given.
  std::vector<std::string> pool_standby;
  std::chrono::milliseconds pool_idle{30'000};
  std::chrono::milliseconds rd_timeout{30'000};
  std::chrono::milliseconds rd_linger{5'000};
  RdCompletions rd_completions = RdCompletions::ordered;

  // Whether some verb, RD aside, has this setting.
  [[nodiscard]] bool any_is(Emulation setting) const {
    const std::array all{srq, xrc, cq_ex, qp_ex, cq_resize, inline_data, query_qp};
    return std::ranges::find(all, setting) != all.end();
  }
};

}  // namespace verbshim
