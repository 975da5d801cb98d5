#pragma once

#include <optional>

#include "emul/device/device_ops.h"

namespace verbshim {

using SetOps = void (*)(verbs_context* context, const void* table);

// Where libibverbs keeps each op in its private table. The layout differs even between releases
// with one ABI number, so it is found by experiment on a context that belongs to no device.
class OpLayout {
 public:
  // `library` is libibverbs' handle. Returns nothing if any cross-check fails.
  static std::optional<OpLayout> probe(void* library, SetOps set_ops);

  // The ops that a vendor's table holds.
  [[nodiscard]] DeviceOps read(const void* table) const;
  // Replaces those of a context's ops that are not null here.
  void write(ibv_context* context, const DeviceOps& ops) const;
  // The context inside the library's verbs_context.
  [[nodiscard]] ibv_context* context_of(verbs_context* start) const;

 private:
  static constexpr int kAbsent = -1;

  struct Slots {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a declared name.
#define VERBSHIM_DECLARE_SLOT(name, result, parameters) int name = kAbsent;
    VERBSHIM_OPS(VERBSHIM_DECLARE_SLOT)
#undef VERBSHIM_DECLARE_SLOT
  };
  class Scratch;

  SetOps set_ops_ = nullptr;
  ptrdiff_t growth_ = 0;
  Slots slots_;
};

struct ExtendedFlag {
  size_t offset;
  uint32_t bit;
};

// The private flag by which ibv_qp_to_qp_ex() knows an extended queue pair, if within `room` bytes.
std::optional<ExtendedFlag> probe_extended_flag(size_t room);

}  // namespace verbshim
