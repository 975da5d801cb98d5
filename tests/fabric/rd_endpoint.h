#pragma once

#include <map>

#include "tests/fabric/mailbox.h"
#include "tests/fabric/node.h"
#include "tests/fabric/posting.h"

namespace verbshim::test {

struct RdSpec {
  uint32_t depth = 16;
  size_t capacity = kLong;
  bool receiving = true;  // Whether the receive queue starts full.
  ibv_comp_channel* channel = nullptr;
  uint64_t send_ops = 0;
  uint32_t sges = 1;
  uint32_t inline_bytes = 0;
};

// A UD queue pair in RTS, with its completion queues, buffers and address handles.
class RdEndpoint {
 public:
  explicit RdEndpoint(const Node& node, const RdSpec& spec = {});

  [[nodiscard]] ibv_qp* qp() const { return qp_.get(); }
  [[nodiscard]] const Address& address() const { return address_; }
  [[nodiscard]] Outbox& outbox() { return outbox_; }
  [[nodiscard]] Inbox& inbox() { return inbox_; }

  // `request` with the peer's address filled in.
  Send addressed(const Address& peer, Send request);
  // Posts a message whose request id is its seed. `how` gives opcode, flags and the like.
  void send(const Address& peer, uint64_t seed, size_t length, Send how = {});
  // Posts through ibv_qp_ex and waits for the result.
  ibv_wc_status perform(const Address& peer, const Send& request, const Operands& operands = {});
  void post_receives(uint32_t count) { inbox_.post(qp(), count); }
  // Throws unless that message is the next to arrive, and posts its buffer again.
  ibv_wc expect(uint64_t seed, size_t length);
  // One message from end to end. Returns the receiver's completion.
  ibv_wc deliver(RdEndpoint& receiver, uint64_t seed, size_t length = kShort, const Send& how = {});

 private:
  const Node& node_;
  Outbox outbox_;
  Inbox inbox_;
  std::map<std::pair<uint64_t, uint64_t>, Ah> routes_;
  Qp qp_;
  Address address_;
};

}  // namespace verbshim::test
