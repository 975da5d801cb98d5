#pragma once

#include <array>
#include <memory>
#include <unordered_map>

#include "common/lock.h"

namespace verbshim {

// Owns a context's emulated queue pairs, SRQs and XRC domains, each under the address that the
// program knows, and counts the users of whatever they depend on.
class ObjectTable {
 public:
  using Dependencies = std::array<const void*, 2>;  // A PD, an SRQ or an XRC domain; may be null.

  void keep(const void* visible, std::shared_ptr<void> object, const Dependencies& dependencies);
  void discard(const void* visible);
  bool is_in_use(const void* visible);
  // Destroys them all, each before what it depends on. No other thread may be in the table.
  void clear();

 private:
  struct Entry {
    std::shared_ptr<void> object;
    Dependencies dependencies;
  };

  Lock lock_;  // A leaf. Guards the maps.
  std::unordered_map<const void*, Entry> entries_;
  std::unordered_map<const void*, unsigned> users_;
};

}  // namespace verbshim
