#pragma once

#include <memory>

#include "emul/address.h"
#include "emul/list.h"
#include "emul/pool/send_queue.h"
#include "emul/reactor.h"

// The sending side of the pool's state. The pool's lock guards all of it.
namespace verbshim {

class Connection;
class Sender;
struct Flow;
struct Active;  // Every flow of the pool.
struct Queued;  // For a connection, for room in a frame, or for the UD queue pair.

// Where an address handle or a connected queue pair leads.
struct Destination {
  ibv_ah_attr attr{};
  Route route;
  const char* refusal = nullptr;  // Why no connection can be made, if so.
};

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

// All that a sender keeps about an idle peer.
struct Peer {
  uint64_t flow_id = 0;      // By which the peer knows what it has had from us.
  uint64_t incarnation = 0;  // Zero until the peer has answered, and after it has failed.
  uint64_t pool = 0;
  uint32_t next_sequence = 0;
  uint8_t port_choice = 0;
  bool speaks_rd = false;
  std::unique_ptr<Flow> flow;
};

// The requests from one queue pair to one peer. It outlives any connection that carries it.
struct Flow : Link<Active>, Link<Queued> {
  enum class State : uint8_t {
    idle,        // Nothing to send, and no connection.
    waiting,     // For a connection.
    connecting,  // `connection` is being made for it.
    open,        // It has a channel on `connection`.
    plain,       // The peer gets plain UD.
  };
  static constexpr uint32_t kFirstWindow = 64;

  Flow(Sender& owner, Peer& known, const PeerKey& whom, const Destination& where)
      : sender(owner), peer(known), key(whom), destination(where) {}

  Sender& sender;
  Peer& peer;
  Connection* connection = nullptr;
  RequestFifo unsent;
  RequestFifo messages;    // Sent and not acknowledged.
  RequestFifo operations;  // Posted to the device.
  uint32_t in_flight = 0;  // The length of `messages`.
  uint32_t offers = 0;     // Among them.
  uint32_t window = kFirstWindow;
  uint16_t channel = 0;
  State state = State::idle;
  bool needs_open = true;
  bool paused = false;       // By the receiver.
  bool resumable = false;    // The receiver will say when to go on; otherwise at `not_before`.
  bool offers_only = false;  // The receiver's buffers are out of its CPU's reach.
  bool holding = false;      // A write with immediate is under way, and its message comes next.
  bool used = false;         // Since the last sweep.
  bool failed = false;

  const PeerKey key;
  const Destination destination;
  Owned<ibv_ah> plain_ah;
  uint8_t absent_ports = 0;  // A bit for each choice that is not the peer's.
  uint8_t silences = 0;      // Attempts in a row that got no answer.
  uint8_t stalls = 0;        // Refusals in a row.
  Time since{};              // Its place in every queue for a connection.
  Time not_before{};
  Time deadline = kNever;     // For a sign of life.
  Time give_up_at = kNever;   // On a receiver that is alive and takes nothing.
  Time doubt_since = kNever;  // Messages may or may not have arrived.
  ibv_wc_status give_up_status = IBV_WC_RETRY_EXC_ERR;

  [[nodiscard]] bool has_work() const { return !unsent.empty() || under_way(); }
  [[nodiscard]] bool under_way() const { return !messages.empty() || !operations.empty(); }
  [[nodiscard]] bool needs_direct() const {
    return offers_only || (!unsent.empty() &&
                           (unsent.front()->traits & (Request::kOperation | Request::kLarge)) != 0);
  }
};

}  // namespace verbshim
