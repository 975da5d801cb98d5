#pragma once

#include <deque>

#include "tests/verbs/rig.h"

namespace verbshim::test {

// RC connections from the device under test to a peer without the plugin. Message n has payload n.
class GapRig {
 public:
  static constexpr uint32_t kSlot = 256;
  static constexpr uint32_t kSlots = 1024;

  struct Connection {
    Qp near;
    Qp far;
  };

  GapRig();

  // On iWARP too. The near end may send at once.
  Connection& connect(const QpSpec& near);

  // A slot of the near end's that holds message `number`.
  ibv_sge outgoing(uint64_t number, uint32_t length = kSlot);
  void expect_at_far_end(uint64_t number, uint32_t length = kSlot);
  void post_far_receives(const Connection& connection, uint64_t first, uint64_t count);
  // Posts a receive with that wr_id at the near end, and sends the message into it.
  void send_to_near_end(const Connection& connection, uint64_t number);
  void expect_at_near_end(const ibv_wc& wc, const Connection& connection, uint64_t number) const;
  // Destroys the queue pairs, as must happen before a CQ that the test has made goes.
  void disconnect() { connections_.clear(); }

 private:
  std::unique_ptr<Switchboard> switchboard_;

 public:
  Device device;
  Device peer;
  Buffer memory;
  Buffer peer_memory;
  Channel channel = device.make_channel();
  Cq peer_cq = peer.make_cq(4 * kSlots);
  Cq cq;  // For the test to fill in.

 private:
  std::deque<Connection> connections_;
};

}  // namespace verbshim::test
