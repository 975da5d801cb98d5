#pragma once

#include <deque>
#include <vector>

#include "tests/bench/link.h"

namespace verbshim::bench {

// Many peers in one process, each a link with a device context of its own. Connection n is peer n.
// Real peers would have a CPU each, so only those with something to do are polled.
class Peers final : public Link {
 public:
  Peers(std::string kind, const LinkShape& shape, uint32_t length);

  Card offer() override;
  void accept(unsigned connection, const Card& peer) override;
  void poll() override;
  void await(unsigned connection) override;

 private:
  struct Peer {
    std::unique_ptr<Link> link;
    uint64_t awaited = 0;
    unsigned polls_left = 0;  // It is in `busy_` unless this is zero.
  };

  bool post(unsigned connection, uint32_t length) override;
  void keep_busy(Peer& peer);

  const std::string kind_;
  const uint32_t length_;
  std::deque<Peer> peers_;
  std::vector<Peer*> busy_;
  size_t next_idle_ = 0;
  uint64_t polls_ = 0;
};

}  // namespace verbshim::bench
