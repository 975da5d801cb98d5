#pragma once

#include "emul/transport/housekeeping.h"
#include "emul/transport/rendezvous.h"

namespace verbshim {

struct ReadyToSend;  // Tags channels that may have a frame to send.
struct Preposting;   // Tags raw channels for which a receive queue is reserved.
struct AckDelayed;   // Tags channels whose acks wait for a reply to ride on.

// All that flows see of a connection: streams, which share its frames. A shared channel lives in
// the plugin's PD and carries any flow between two pools. A direct one lives in the programs' PDs
// and carries one flow, so that a bad key breaks nothing else. A raw one is a direct one
// that carries bare messages in place of frames. The pool's lock guards it.
class FrameChannel : public Link<ReadyToSend>,
                     public Link<AckDelayed>,
                     public Link<AwaitsFrame>,
                     public Link<Preposting> {
 public:
  // A channel only moves down this list.
  enum class State : uint8_t {
    held,        // A peer's request that waits for a connection slot.
    connecting,  // It has a slot.
    accepted,    // It opens at the peer's first frame, which on iWARP must come first.
    open,
    broken,  // It sends nothing more, and waits to be destroyed.
  };

  FrameChannel(const Device& device, Housekeeping& housekeeping, uint32_t index)
      : ring(device, index), housekeeping_(housekeeping) {}

  FrameRing ring;
  bool active = false;  // This end asked for it.
  bool direct = false;
  bool raw = false;
  uint8_t version = wire::kMinVersion;
  uint8_t features = 0;  // The bits that both ends have.
  Route route;           // Between the addresses that the programs know each other by.
  RailPath path;         // The way that it really takes. A rerouted one has a standby at some end.
  ibv_ah_attr way{};     // To the peer along `route`, as a queue pair has it; not on iWARP.
  uint64_t peer_pool = 0;

  // The TxFlowTable and the FrameWriter write these.
  std::vector<TxFlow*> tx_streams;  // By stream; null where a flow has left.
  List<TxFlow, Queued> ready;       // The flows that have something to send, served in turn.
  TxFlow* initiator = nullptr;      // The flow that it is being made for.
  TxFlow* mover = nullptr;          // The flow whose next_channel it is.
  RendezvousTx rendezvous_tx;
  uint32_t backlog = 0;        // Roughly, the bytes that wait for a frame.
  uint8_t data_sent = 0;       // Frames with a message or an RTS. It wraps.
  uint8_t data_answered = 0;   // Those of them that the peer has seen.
  uint8_t streaming = 0;       // So many more frames count as part of a stream of messages.
  uint8_t flags = 0;           // For the next frame's header.
  uint8_t flags_sent = 0;      // Those that have gone out.
  bool must_send = false;      // Even an empty frame.
  uint8_t access = 0;          // What the passive end of a direct channel allows RDMA to do,
  uint32_t rdma_qkey = 0;      // with this Q_Key.
  bool made_for_rdma = false;  // So `access` is as fresh as can be, until RDMA is first posted.
  uint8_t queueing =
      0;  // On a raw one: grows while short messages queue up, and shrinks otherwise.
  std::unique_ptr<RemoteKeys> remote_keys;  // If it is direct and the peer is on a standby.

  // The RxFlowTable and the Transport write these.
  std::vector<std::unique_ptr<RxStream>> rx_streams;  // By stream, with gaps.
  List<RxStream, AckDue> acks_due;
  RxEndpoint* target = nullptr;  // At the passive end of a direct channel, whose PD it is in.
  RendezvousRx rendezvous_rx;
  std::array<std::byte, kGrhBytes> grh{};  // What goes in front of each RD message.
  uint8_t data_seen = 0;                   // Frames with a message or an RTS. It wraps.
  uint8_t data_unanswered = 0;             // Those of them since this end's last frame.
  uint8_t peer_flags = 0;
  bool peer_takes_datagrams = false;

  // The RawReceiver writes these, but for the first.
  uint32_t most_receives = 0;   // That its queue pair holds.
  uint32_t most_preposted = 0;  // So far.
  uint32_t refill_at = 0;       // More are posted once no more than this many are left.
  bool is_recalled = false;
  bool has_lost_device = false;  // The kernel has removed it, so no flush will come.
  Time reserved_at;

  // The Transport writes these.
  bool had_burst = false;       // Of data frames, since the FrameBalancer last cleared it.
  bool distrusted = false;      // A frame was not handled whole, so no later one may be.
  bool flushed = false;         // Some request completed as flushed.
  bool had_error = false;       // Some request failed for a reason of its own.
  bool is_unreachable = false;  // It broke because its path did.
  bool heard = false;           // From the peer, since the Watchdog last cleared it.
  bool carried = false;         // Data, likewise.

  [[nodiscard]] State state() const { return state_; }
  [[nodiscard]] bool is_open() const { return state_ == State::open; }
  [[nodiscard]] bool is_broken() const { return state_ == State::broken; }
  [[nodiscard]] bool is_closing() const { return (flags & wire::FrameHeader::kClosing) != 0; }
  [[nodiscard]] bool is_rerouted() const { return !path.route.has_ends_of(route); }
  // Whether this is the passive end of a direct channel, and the peer's RDMA passes unseen.
  [[nodiscard]] bool allows_rdma() const {
    return !active && (access & ~wire::Answer::kWrongQkey) != 0;
  }
  void enter(State next) {
    VERBSHIM_ASSERT(next > state_);
    state_ = next;
  }
  // Breaks it, which is safe inside a poll. `why` is null for an end that is no surprise.
  [[gnu::noinline]] void fail(const char* why);
  [[gnu::noinline]] void fail_with(ibv_wc_status status);
  // Whether any of its flows meets the condition.
  template <typename Condition>
  [[nodiscard]] bool any_flow(Condition condition) const {
    return std::ranges::any_of(
        tx_streams, [&](const TxFlow* flow) { return flow != nullptr && condition(*flow); });
  }
  [[nodiscard]] TxFlow* direct_flow() const {
    return direct && !tx_streams.empty() ? tx_streams.front() : nullptr;
  }

  // Whether a frame of data should go now. Otherwise messages wait, and share a later one.
  [[nodiscard]] bool wants_data() const {
    return uint8_t(data_sent - data_answered) <
               (streaming != 0 ? kEagerFramesInAStream : kEagerFrames) ||
           backlog >= wire::kMaxEager;
  }
  // A message of this length waits. Returns whether that makes a frame worth sending now. It does
  // if a signalled send ends a run of unsignalled ones, since the program will wait for that one.
  bool add_backlog(uint32_t length, bool ends_run) {
    backlog += length + sizeof(wire::Message);
    if (ends_run && backlog >= kMinRunBytes) backlog += wire::kMaxEager;
    return backlog >= wire::kMaxEager;
  }
  void count_data_frame(uint64_t messages);
  // Whether a frame must go now, with or without data.
  [[nodiscard]] bool is_frame_due() const {
    return must_send || flags != flags_sent || data_unanswered > 1 || must_return_credit();
  }
  // If both ends spent their last credit on a frame that returns none, each would wait for the
  // other. So only one may: the end that sends RTSs, which often has just one.
  [[nodiscard]] bool may_spend_last_credit() const {
    return ring.has_credit_to_return() || (direct && active);
  }
  void write_acks(wire::Writer& writer);
  // The record goes out in the next frame that has room. The caller makes the channel ready.
  template <typename Body>
  void add_extension(wire::Kind kind, const Body& body) {
    const size_t end = extensions_.size();
    extensions_.resize(end + sizeof(wire::Extension) + sizeof(body));
    wire::Writer(&extensions_[end], extensions_.size() - end, 0).write_extension(kind, body);
    must_send = true;
  }
  // The bytes of those that wait.
  [[nodiscard]] size_t unsent_extensions() const { return extensions_.size(); }
  [[gnu::noinline]] void write_extensions(wire::Writer& writer);
  // Breaks the channel, and returns false, if the device refuses.
  bool send_frame(const wire::Writer& frame);

  // Makes the next frame signalled, so that its completion shows that the acks have arrived.
  void request_confirmation() { must_send = must_confirm_ = true; }
  [[nodiscard]] bool awaits_confirmation() const {
    return must_confirm_ || (unconfirmed_ && !ring.is_done(*unconfirmed_));
  }

 private:
  static constexpr uint8_t kEagerFrames = 4;           // Unanswered ones, past which messages wait.
  static constexpr uint8_t kEagerFramesInAStream = 2;  // A peer answers this many at once.
  static constexpr uint32_t kMinRunBytes = 1024;       // Shorter runs gain more by sharing a frame.

  // Whether the peer is low on credit. The test is strictly less than half, or at the least depth
  // the two ends would keep answering each other's credit frames.
  [[nodiscard]] bool must_return_credit() const {
    const uint16_t left = ring.peer_credits() - rendezvous_rx.announced();
    return left < (rendezvous_rx.is_in_use() ? 1 : ring.depth() / 2) && ring.has_credit_to_return();
  }

  Housekeeping& housekeeping_;
  State state_ = State::held;
  std::vector<std::byte> extensions_;  // Whole records, oldest first.
  bool must_confirm_ = false;
  std::optional<uint16_t> unconfirmed_;  // The count of frames up to the last one to be confirmed.
};

}  // namespace verbshim
