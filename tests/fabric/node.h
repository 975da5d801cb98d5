#pragma once

#include <string>
#include <utility>
#include <vector>

#include "tests/support/support.h"

namespace verbshim::test {

// $TEST_DEVICE and $TEST_PEER_DEVICE: sim0 and sim1 unless set.
enum class Site { near, far };

// Environment variables and their values. Of two with one name, the later wins.
using Settings = std::vector<std::pair<const char*, std::string>>;

// A device opened with `rd = require` and the given settings, addressed by GID $TEST_GID_INDEX.
class Node : public Device {
 public:
  explicit Node(Site site, const Settings& settings = {});

  [[nodiscard]] Ah route(const ibv_gid& destination) const;
};

int gid_index();

}  // namespace verbshim::test
