#pragma once

#include <optional>
#include <unordered_map>

#include "emul/context/regions.h"
#include "emul/device/device.h"

namespace verbshim {

// Owns the twins, on a standby device, of the program's protection domains and memory regions. Each
// is made at first need, with the range and the access flags of its original, so the standby checks
// what the program's own device would. The lock of the engine that owns it guards it.
class MemoryMirror {
 public:
  MemoryMirror(const Device& standby, const Regions& regions)
      : device(standby), regions_(regions) {}

  const Device& device;

  // Takes the handle of one of the program's. Throws.
  ibv_pd* twin_of(uint32_t pd);
  // These are empty for a key that is not valid, and for memory that the standby does not take.
  std::optional<uint32_t> lkey_for(uint32_t lkey);
  std::optional<uint32_t> rkey_for(uint32_t rkey, uint32_t pd);
  // Gives up the twin of a region that has been withdrawn, if it has one.
  Owned<ibv_mr> take(uint32_t lkey);

 private:
  const ibv_mr* twin_of(const Region& region);
  ibv_mr* register_again(const Region& region, ibv_pd* pd) const;

  const Regions& regions_;
  std::unordered_map<uint32_t, Owned<ibv_pd>> pds_;  // By the original's handle.
  std::unordered_map<uint32_t, Owned<ibv_mr>> mrs_;  // By the original's lkey.
};

}  // namespace verbshim
