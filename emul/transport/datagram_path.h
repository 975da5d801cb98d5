#pragma once

#include "emul/transport/datagram_socket.h"
#include "emul/transport/rx_flow_table.h"

namespace verbshim {

// Carries short messages in datagrams, between pools that have had to give up their connection.
// The flows keep their sequence numbers, and a sender goes back to the oldest unacknowledged
// message after a time-out. Anything but loss and a lack of receives sends the flow back to a
// connection. It owns the socket and the estimate of a round trip. The pool's lock guards it.
class DatagramPath {
 public:
  DatagramPath(Engine& engine, Housekeeping& housekeeping, DatagramPeers& peers,
               TxFlowTable& tx_flows, RxFlowTable& rx_flows)
      : counters_(engine.counters()),
        housekeeping_(housekeeping),
        peers_(peers),
        tx_flows_(tx_flows),
        rx_flows_(rx_flows),
        arrival_(engine.ctx().device, housekeeping, 0) {}

  std::unique_ptr<DatagramSocket> socket;  // Null until it is needed.
  bool has_room = false;                   // The pool, for more connections.

  [[gnu::noinline]] void send();
  void on_completion(const ibv_wc& wc);
  void check_timers(Time now);
  // Nothing confirms an ack, so a receiver stays for as long as a sender may ask again.
  [[nodiscard]] Time acks_owed_until() const { return acks_owed_until_; }

 private:
  void send_datagram(TxFlow& flow);
  void on_datagram(std::span<const std::byte> bytes, uint32_t source_qp);
  void on_data(DatagramPeer& peer, const wire::Datagram& head, wire::Reader reader);
  void on_ack(const DatagramPeer& peer, const wire::Datagram& head);
  void on_socket_failure();
  void restart_timer(TxFlow& flow, Time now);
  [[nodiscard]] Clock::duration timeout() const;

  Counters& counters_;
  Housekeeping& housekeeping_;
  DatagramPeers& peers_;
  TxFlowTable& tx_flows_;
  RxFlowTable& rx_flows_;
  FrameChannel arrival_;          // Holds a stream for the length of one datagram, and never opens.
  Clock::duration round_trip_{};  // A moving average.
  Time last_sent_;
  Time acks_owed_until_;
  bool is_ticking_ = false;  // check_timers() is due again without being asked.
};

}  // namespace verbshim
