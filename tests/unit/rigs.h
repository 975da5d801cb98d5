#pragma once

// Small programs' worth of verbs objects on the simulated devices.

#include <deque>
#include <memory>
#include <vector>

#include "tests/sim/sim.h"
#include "tests/unit/cm_peer.h"

namespace verbshim::test {

// A device with a CQ and memory in equal slots.
struct Node {
  explicit Node(int device_number, uint32_t slot_count = 256, uint32_t slot_bytes = 1024);

  [[nodiscard]] ibv_sge slot(uint64_t number, uint32_t length) const {
    return buffer.sge(number % slots * slot_size, length);
  }
  [[nodiscard]] ibv_sge slot(uint64_t number) const { return slot(number, slot_size); }
  [[nodiscard]] std::span<uint8_t> bytes(uint64_t number, uint32_t length) const {
    return buffer.bytes(number % slots * slot_size, length);
  }

  uint32_t slots;
  uint32_t slot_size;
  Device device;
  Channel channel = device.make_channel();
  Cq cq = device.make_cq(static_cast<int>(4 * slots), channel.get());
  Buffer buffer{device.pd(), size_t{slots} * slot_size};
};

// An RC connection, made as its transport requires. `sender` may send first.
struct Connection {
  Connection(Qp sending, Qp receiving, const LinkSpec& spec = {});

  Qp sender;
  Qp member;
  std::unique_ptr<CmLink> link;
};

// Plain queue pairs on sim0, connected to the members of an SRQ on sim1. Message n has payload n
// and is sent from slot n; receive n has that wr_id and slot.
struct SrqRig {
  explicit SrqRig(uint32_t depth = 64, uint32_t slot_size = 1024, uint32_t sges = 1);

  [[nodiscard]] Qp make_member() const;
  [[nodiscard]] Qp make_sender() const;
  Connection& connect(const LinkSpec& spec = {});
  void post(int count = 1);
  void send(const Connection& connection, uint32_t length = 100);
  // Checks the next completion's order and payload, and takes one of the senders' completions.
  ibv_wc receive();
  void exchange(const Connection& connection, uint32_t length = 100);

  Node from;
  Node to;
  Srq srq;
  std::deque<Connection> connections;
  uint64_t posted = 0;
  uint64_t sent = 0;
  uint64_t received = 0;
};

// A UD queue pair in a context of its own.
struct Datagrams {
  explicit Datagrams(int device_number);
  // The send's status. If it succeeds, the message must arrive whole.
  [[nodiscard]] ibv_wc_status send_to(const Datagrams& peer, ibv_ah_attr route) const;

  Node node;
  Qp qp = make_qp(node.device.pd(), {.type = IBV_QPT_UD, .send_cq = node.cq.get()});
};

// An XRC send queue pair on sim0, connected to a private domain with two SRQs on sim1.
struct XrcRig {
  XrcRig();
  void post(size_t target);
  // One checked message to SRQ `target`.
  void exchange(size_t target, uint32_t length);

  struct CloseDomain {
    void operator()(ibv_xrcd* opened) const { ibv_close_xrcd(opened); }
  };
  Node from{0, 2, 32 << 10};
  Node to{1, 2, 32 << 10};
  std::unique_ptr<ibv_xrcd, CloseDomain> domain;
  std::array<Srq, 2> srqs;
  Qp receiver;
  Qp sender;
  uint64_t posted = 0;
  uint64_t exchanged = 0;
};

}  // namespace verbshim::test
