#pragma once

#include <map>

#include "tests/unit/rigs.h"

namespace verbshim::test {

// Reliable-datagram endpoints on sim0, sim1, ... that check every message they exchange: whole,
// once, in order, and with send completions in posting order. A breach is a std::logic_error and
// an error completion a std::runtime_error. Endpoint e lives on host e % hosts.
class Swarm {
 public:
  static constexpr uint32_t kDepth = 8;  // Of each send and receive queue.
  static constexpr uint32_t kShortest = 16;

  Swarm(uint32_t hosts, uint32_t endpoints_per_host, uint32_t longest = 200);

  // False if the send queue is full.
  bool try_send(uint32_t from, uint32_t to, uint32_t length = kShortest);
  void send(uint32_t from, uint32_t to, uint32_t length = kShortest);
  // Polls every host once. False if nothing had completed.
  bool poll();
  // Throws ETIMEDOUT if progress stops before every message is both received and completed.
  void drain();

  [[nodiscard]] uint32_t size() const { return endpoints_.size(); }
  [[nodiscard]] uint64_t received() const { return received_; }
  [[nodiscard]] ibv_qp* qp(uint32_t endpoint) const { return endpoints_[endpoint].qp.get(); }
  [[nodiscard]] Node& node(uint32_t endpoint) const { return *nodes_[endpoint % nodes_.size()]; }
  void drop_address_handles() { handles_.clear(); }
  void destroy(uint32_t endpoint) { endpoints_[endpoint].qp.reset(); }

 private:
  struct Endpoint {
    Qp qp;
    uint32_t number;
    uint32_t posted = 0;
    uint32_t completed = 0;
  };
  struct Flow {
    uint32_t sent = 0;
    uint32_t received = 0;
  };

  [[nodiscard]] uint64_t slot(uint32_t endpoint, uint32_t index) const;
  void post_receive(uint32_t endpoint, uint32_t index);
  void check_receive(uint32_t endpoint, uint32_t index, const ibv_wc& wc);
  bool poll(Node& host);

  std::vector<std::unique_ptr<Node>> nodes_;
  std::map<std::pair<Node*, Node*>, Ah> handles_;
  std::vector<Endpoint> endpoints_;
  std::map<std::pair<uint32_t, uint32_t>, Flow> flows_;
  uint64_t sent_ = 0;
  uint64_t received_ = 0;
  uint64_t completed_ = 0;
};

}  // namespace verbshim::test
