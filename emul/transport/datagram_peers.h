#pragma once

#include "emul/transport/frame_channel.h"

namespace verbshim {

// Another pool, as datagrams reach it. The two have had a connection.
struct DatagramPeer {
  uint64_t pair = 0;
  uint64_t pool = 0;
  Route route;
  ibv_ah_attr way{};
  std::array<std::byte, kGrhBytes> grh{};
  std::shared_ptr<ibv_ah> ah;  // Null until this end is ready for it.
  uint32_t qp_num = 0;         // Zero until the other end is.
  uint32_t max_bytes = 0;      // Of a datagram.
  uint32_t flows = 0;
  uint8_t age = 0;  // Calls of expire() since it was last used.
};

// Owns the records of the pools that take datagrams, and the table of the flows that send them.
// The pool's lock guards it.
class DatagramPeers {
 public:
  // What goes in front of the first payload in a datagram.
  static constexpr uint32_t kOverhead =
      sizeof(wire::Datagram) + sizeof(wire::Open) + sizeof(wire::Message);

  explicit DatagramPeers(uint64_t own_pool) : own_pool_(own_pool) {}

  std::unordered_map<uint64_t, TxFlow*> flows;  // By id.
  List<TxFlow, Queued> ready;  // Those that have something to send, served in turn.
  bool is_usable = false;      // This end's UD queue pair.

  DatagramPeer* find(uint64_t pair);
  // Makes the record at first need. Returns null if there are too many.
  DatagramPeer* record_of(uint64_t pool, const Route& route);
  static bool fits(const DatagramPeer& peer, const SendWqe& wqe) {
    return wqe.traits == 0 && kOverhead + wqe.record.length <= peer.max_bytes;
  }
  // Puts the flow in the datagram state, if its peer and its next message allow that.
  bool adopt(TxFlow& flow);
  // Leaves a flow idle that was in that state.
  void release(TxFlow& flow);
  // Forgets the pools that have been idle for a few calls, and returns their address handles.
  std::vector<std::shared_ptr<ibv_ah>> expire();
  // No flow may be left.
  std::unordered_map<uint64_t, DatagramPeer> take_all() { return std::exchange(peers_, {}); }
  [[nodiscard]] bool empty() const { return peers_.empty(); }

 private:
  [[nodiscard]] uint64_t pair_of(uint64_t pool, const Route& route) const;

  const uint64_t own_pool_;
  std::unordered_map<uint64_t, DatagramPeer> peers_;  // By pair.
};

}  // namespace verbshim
