#pragma once

#include "common/options.h"
#include "emul/device/device.h"

// What the device and the settings allow every emulated receive queue.
namespace verbshim {

// Entries of an internal CQ that are kept for the plugin's own queue pairs.
inline constexpr uint32_t kReservedCqEntries = 8;

// Whether every RC member must hold as many buffers as its SRQ has entries.
inline bool always_full_depth(const Device& device, const Options& options) {
  return device.is_iwarp() || options.srq_depth == SrqDepth::full;
}

// Of a member's real receive queue.
inline uint32_t max_queue_size(const Device& device) {
  const ibv_device_attr& limits = device.limits();
  return std::min<uint32_t>(limits.max_qp_wr, limits.max_cqe - kReservedCqEntries);
}

inline uint32_t max_srq_entries(const Device& device, const Options& options) {
  constexpr uint32_t kMaxEntries = 1 << 20;
  return always_full_depth(device, options) ? std::min(kMaxEntries, max_queue_size(device))
                                            : kMaxEntries;
}

}  // namespace verbshim
