#pragma once

#include "emul/device/address.h"
#include "emul/transport/send_queue.h"

namespace verbshim {

class FrameChannel;
struct TxFlow;
struct DatagramPeer;
struct Offered;  // Tags flows that have been offered a raw connection.
struct InTable;  // Tags the list of all a pool's flows.
struct Queued;   // Tags the wait for a connection, for room in a frame, or for the UD queue pair.

// A remote RD queue pair or XRC SRQ.
struct PeerKey {
  Ip address;
  uint32_t number;
  bool operator==(const PeerKey&) const = default;

  struct Hash {
    size_t operator()(const PeerKey& key) const noexcept {
      const auto halves = std::bit_cast<std::array<uint64_t, 2>>(key.address.bytes);
      return ((halves[0] ^ std::rotl(halves[1], 29)) * 0x9e3779b97f4a7c15ULL >> 16) + key.number;
    }
  };
};

// All that a sending queue pair keeps about a peer while it has no flow to it.
struct Peer {
  uint64_t flow_id = 0;      // The peer remembers by this which messages it has had.
  uint64_t incarnation = 0;  // Zero until the peer has answered, and after it has failed.
  uint64_t pool = 0;         // The id of the peer's pool, or zero likewise.
  uint32_t next_sequence = 0;
  uint8_t port_choice = 0;    // Which of the ports that its number selects to try first.
  bool speaks_rd = false;     // So it never gets plain UD.
  bool needs_frames = false;  // It has been sent what a raw connection cannot carry.
  std::unique_ptr<TxFlow> flow;
};

// Owns the order of the WQEs from one queue pair to one peer. It outlives any channel that carries
// it. The pool's lock guards it.
struct TxFlow : Link<InTable>, Link<Queued>, Link<Offered> {
  enum class State : uint8_t {
    idle,        // It has no channel, and nothing to send.
    waiting,     // For a channel.
    connecting,  // `channel` is being made for it.
    open,        // It has a stream on `channel`.
    plain,       // The peer gets plain UD.
    datagram,    // The pool sends its messages in datagrams, and retransmits them.
  };
  static constexpr uint32_t kFirstWindow = 64;
  static constexpr uint8_t kMaxSilences = 4;

  // Without a `shared_order`, the flow's WQEs complete in one of its own.
  TxFlow(TxEndpoint& from, CompletionOrder* shared_order, Peer& to, const PeerKey& to_key,
         const Path& first_path)
      : sender(from),
        peer(to),
        order(shared_order != nullptr ? *shared_order : own_order),
        key(to_key),
        paths{first_path} {}

  TxEndpoint& sender;
  Peer& peer;
  CompletionOrder own_order{sender};
  CompletionOrder& order;
  FrameChannel* channel = nullptr;
  WqeFifo unsent;
  WqeFifo unacked;                 // Messages and RTSs in flight.
  WqeFifo on_device;               // RDMA, atomics and plain datagrams in flight.
  uint32_t in_flight = 0;          // The length of `unacked`.
  uint32_t rts_in_flight = 0;      // The RTSs among those.
  uint32_t window = kFirstWindow;  // The most messages in flight.
  uint16_t stream = 0;
  State state = State::idle;
  bool needs_open = true;        // An Open record must come before the next message.
  bool paused = false;           // By the receiver.
  bool resumable = false;        // The receiver will end the pause; otherwise `retry_at` does.
  bool rendezvous_only = false;  // The receiver's CPU cannot write its buffers.
  bool awaits_write = false;     // A write with immediate data is in flight; its message is next.
  bool used = false;             // Since the last check of its timers.
  bool failed = false;           // The peer has been given up.

  FrameChannel* next_channel = nullptr;   // A raw one, which it moves to once that is open.
  uint32_t raw_qkey = 0;                  // Of the offer.
  DatagramPeer* datagram_peer = nullptr;  // In the datagram state.
  uint8_t roomy_acks = 0;                 // Datagram acks in a row while both pools had room.
  bool needs_connection = false;          // Datagrams will not do, until it has had one.

  const PeerKey key;
  std::vector<Path> paths;  // The program's address handles, never none. The first is in use.
  std::optional<RailPath> next_path;  // In place of its PeerHost's, which it has found dead.
  Owned<ibv_ah> plain_ah;             // The program may destroy its own while a WQE still waits.
  uint8_t absent_ports = 0;           // A bit for each port choice that is not the peer's.
  uint8_t silences = 0;               // Connection attempts in a row that got no answer.
  uint8_t silences_on_path = 0;       // Those of them since it last chose another path.
  uint8_t stalls = 0;                 // Refusals in a row.
  int local_error = 0;  // The errno with which its last attempt failed at this end, if it did.
  Time since{};         // When it began to wait. The oldest gets the next connection slot.
  Time retry_at{};
  Time deadline = kNever;        // For a sign of life from the peer.
  Time give_up_at = kNever;      // On a receiver that is alive and takes nothing.
  Time in_doubt_since = kNever;  // When a channel was lost with messages in flight.
  Time linger_until = kNever;    // Set by a Linger that has waited for it, until it makes progress.
  ibv_wc_status give_up_status = IBV_WC_RETRY_EXC_ERR;

  [[nodiscard]] const Path& path() const { return paths.front(); }
  [[nodiscard]] bool has_in_flight() const { return !unacked.empty() || !on_device.empty(); }
  [[nodiscard]] bool is_invalidating() const {
    return !unacked.empty() && unacked.front().opcode == IBV_WR_SEND_WITH_INV;
  }
  [[nodiscard]] bool has_work() const { return !unsent.empty() || has_in_flight(); }
  [[nodiscard]] bool refers_to(uint32_t lkey) const {
    return std::ranges::any_of(std::array{&unsent, &unacked, &on_device}, [&](const WqeFifo* fifo) {
      return std::any_of(fifo->begin(), fifo->end(),
                         [&](const SendWqe& wqe) { return wqe.refers_to(lkey); });
    });
  }
  [[nodiscard]] bool needs_direct() const {
    return rendezvous_only ||
           (!unsent.empty() && (unsent.front().traits & (SendWqe::kRdma | SendWqe::kLarge)) != 0);
  }
  // A flow leaves a channel, plain UD or datagrams only for the idle state.
  void enter(State next) {
    VERBSHIM_ASSERT(next == state || next == State::idle || state == State::idle ||
                    state == State::waiting);
    VERBSHIM_ASSERT((channel != nullptr) == (next == State::connecting || next == State::open));
    state = next;
  }
};

}  // namespace verbshim
