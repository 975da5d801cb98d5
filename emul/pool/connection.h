#pragma once

#include <optional>

#include "emul/cm.h"
#include "emul/pool/endpoint.h"

namespace verbshim {

struct Busy;  // May have something to send.
struct Postponed;
struct Owing;    // An ack is due.
struct Starved;  // Waits for the program to post a receive.

// The receiving end of one channel.
struct Binding : Link<Owing>, Link<Starved> {
  Connection* connection = nullptr;
  Receiver* receiver = nullptr;  // Null once it has gone, and then so is `inflow`.
  Inflow* inflow = nullptr;
  Admission admission;
  ibv_wc completion{};  // What all its completions share.
  uint32_t next = 0;    // The number of the next message on the channel.
  uint32_t window = 0;
  uint32_t via = 0;
  uint16_t channel = 0;
  wire::Verdict stop = wire::Verdict::ok;
  bool stop_sent = false;
  bool resume = false;  // There are receives again.
};

// A receive of the program's, posted on a direct connection for one offer.
struct Landing {
  Loan original;
  Binding* binding;
  ibv_wc completion;
  uint32_t sequence;
  uint32_t length;
  uint16_t position;
  Solicited solicited;
};

template <typename T, size_t kCapacity>
class SmallRing {
 public:
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] bool full() const { return size_ == kCapacity; }
  [[nodiscard]] uint32_t size() const { return size_; }
  T& operator[](uint32_t index) { return items_[(head_ + index) % kCapacity]; }
  T& front() { return (*this)[0]; }
  T& back() { return (*this)[size_ - 1]; }
  // The place after the last, which grow() then takes in.
  T& spare() {
    if (items_.empty()) items_.resize(kCapacity);
    return (*this)[size_];
  }
  void grow() { ++size_; }
  void pop_front() {
    head_ = (head_ + 1) % kCapacity;
    --size_;
  }
  void pop_back() { --size_; }

 private:
  std::vector<T> items_;
  uint32_t head_ = 0;
  uint32_t size_ = 0;
};

// One RC connection of the pool: its queue pair, its frames and their credits. Shared ones live in
// the plugin's PD and carry any flow between two pools. A direct one lives in the programs' PDs and
// carries one flow, so that a bad key breaks nothing else. The pool's lock guards it.
class Connection : public Link<Busy>, public Link<Postponed> {
 public:
  enum class State : uint8_t {
    held,       // A request that waits for room in the pool; it has no queue pair.
    resolving,  //
    requested,  //
    accepted,   // Open at the peer's first frame, which on iWARP must come first.
    open,
    broken,  // For the background thread to take apart.
  };
  // What a completion is for.
  enum class Work : uint8_t { receive, frame, operation, payload, plain };
  static constexpr uint32_t kMostOperations = 128;

  static uint64_t wr_id(uint32_t index, Work work, uint16_t count = 0) {
    return uint64_t{index} << 32 | uint32_t{static_cast<uint8_t>(work)} << 16 | count;
  }

  Connection(const Device& device, uint32_t place, uint8_t frames)
      : index(place), depth(frames), device_(device) {}

  const uint32_t index;
  const uint8_t depth;
  State state = State::held;
  bool active = false;  // This end asked for it.
  bool direct = false;
  bool counted = false;  // Against pool_size.
  CmId id;
  Route route;
  uint64_t peer_pool = 0;
  wire::Hello hello;              // What was asked, by either end.
  uint8_t peer_reads = 0;         // From the request.
  uint8_t access = 0;             // What the passive end of a direct connection allows.
  bool just_asked = false;        // It was made for the flow's next RDMA request.
  Flow* founder = nullptr;        // The flow that it is being made for.
  Receiver* target = nullptr;     // At the passive end of a direct connection,
  const Sender* owner = nullptr;  // and at its active end: whose PD it is in.
  size_t lane = 0;
  std::array<std::byte, kGrhBytes> grh{};

  // Sending.
  std::vector<Flow*> channels;  // Null where a flow has left.
  List<Flow, Queued> ready;
  List<Binding, Owing> owing;
  SmallRing<wire::Grant, wire::kMostOffers> grants;
  uint32_t backlog = 0;     // Roughly, the bytes that wait for a frame.
  uint32_t operations = 0;  // And payloads, on the device.
  uint8_t data_sent = 0;
  uint8_t data_answered = 0;
  uint8_t streaming = 0;  // For so many more data frames, unless one is shared again.
  uint8_t flags = 0;      // Of the next frame.
  uint8_t flags_sent = 0;
  bool must_send = false;     // Even an empty frame.
  bool must_confirm = false;  // The next frame is signalled.

  // Receiving.
  std::vector<std::unique_ptr<Binding>> bindings;  // By channel, with gaps.
  SmallRing<Landing, wire::kMostOffers> landings;
  uint32_t grants_unsent = 0;  // The last so many landings.
  uint8_t data_seen = 0;
  uint8_t data_unanswered = 0;
  uint8_t peer_flags = 0;
  bool taking_offers = false;
  bool distrusted = false;  // A frame was not handled whole, so no later one may be.
  bool flushed = false;     // Some work was.
  bool failed = false;      // Some work did, for a reason of its own.

  // Watched by the background thread.
  bool heard = false;
  bool carried = false;
  Time since{};  // Its place in the queue while held; then when it entered its state.
  Time last_heard{};
  Time last_carried{};
  Time last_ping{};
  Time due = kNever;  // For the answer, the first frame, or the device's last completions.

  [[nodiscard]] bool closing() const { return (flags & wire::FrameHeader::kClosing) != 0; }
  [[nodiscard]] bool is_open() const { return state == State::open; }
  // Whether `target` has taken back something that it granted to this connection.
  [[nodiscard]] bool is_outdated() const;
  [[nodiscard]] ibv_qp* qp() const { return qp_.get(); }
  [[nodiscard]] uint32_t completions() const;
  [[nodiscard]] size_t pinned() const { return frames_ ? frames_->size() : 0; }
  [[nodiscard]] uint32_t max_recv_sge() const { return max_recv_sge_; }

  // These throw.
  void create_qp(ibv_pd* pd, ibv_cq* cq, uint32_t max_sge);
  void start_receiving();
  void start_sending(uint8_t peer_depth, uint8_t reads_out, uint8_t reads_in);
  void destroy_qp() { qp_.reset(); }

  // Frames and credits. Each send takes one of the peer's receives, in order.

  // Sends that the peer has a receive for, the granted ones included.
  [[nodiscard]] uint16_t credits() const { return peer_posted_ - sent_; }
  [[nodiscard]] uint16_t position() const { return sent_; }
  [[nodiscard]] bool has_free_frame() const {
    return uint16_t(frames_sent_ - frames_done_) < depth;
  }
  [[nodiscard]] bool all_frames_done() const { return frames_sent_ == frames_done_; }
  [[nodiscard]] bool has_credit_to_return() const { return posted_ != announced_; }
  // Whether the peer may be about to run out. With exactly half of the least depth left, a frame
  // that returned credit would earn one in return, and so on beside every message.
  [[nodiscard]] bool must_return_credit() const {
    const uint16_t left = announced_ - received_ - (landings.size() - grants_unsent);
    return left < (taking_offers ? 1 : depth / 2) && has_credit_to_return();
  }
  // If both ends spent the last on a frame that returns none, each would wait for the other. So one
  // may: the end that makes offers, which often has only one.
  [[nodiscard]] bool may_spend_last_credit() const {
    return has_credit_to_return() || (direct && active);
  }
  [[nodiscard]] std::byte* next_frame() const { return sending_.next; }
  bool send_frame(uint32_t bytes);
  void frame_done(uint16_t count) {
    frames_done_ = count;
    if (unconfirmed_ == count) unconfirmed_.reset();
  }
  [[nodiscard]] bool awaits_confirmation() const { return must_confirm || unconfirmed_; }
  bool post(ibv_send_wr& wr, Work work);
  bool take_credit(uint16_t posted);

  // Whether the receive that has just completed is the oldest landing.
  [[nodiscard]] bool landing_is_next() {
    return !landings.empty() && landings.front().position == received_;
  }
  void count_landing() { ++received_; }
  const std::byte* take_frame() {
    ++received_;
    --frames_posted_;
    return taking_.advance();
  }
  [[gnu::noinline]] bool replenish();
  // All that replenish() has to do after one frame on a shared connection.
  bool post_frame_receive();
  bool post_landing(Loan& target_sges, uint16_t& landing_position);

 private:
  // A place that goes round `depth` frames.
  struct Cursor {
    std::byte* next = nullptr;
    std::byte* first = nullptr;
    std::byte* last = nullptr;

    std::byte* advance() {
      return std::exchange(next, next == last ? first : next + wire::kFrameBytes);
    }
  };

  void move_to(ibv_qp_state next, uint8_t reads_out, uint8_t reads_in);

  const Device& device_;
  std::optional<PinnedBuffer> frames_;  // `depth` to send, then `depth` to receive.
  Owned<ibv_qp> qp_;
  Cursor sending_;
  Cursor posting_;
  Cursor taking_;
  uint32_t max_recv_sge_ = 1;
  ibv_sge send_sge_{};
  ibv_send_wr send_wr_{};
  ibv_sge recv_sge_{};
  ibv_recv_wr recv_wr_{};

  uint32_t frames_posted_ = 0;  // And not yet taken.

  // All of these wrap.
  uint16_t sent_ = 0;
  uint16_t peer_posted_ = 0;
  uint16_t posted_ = 0;
  uint16_t announced_ = 0;
  uint16_t received_ = 0;
  uint16_t frames_sent_ = 0;
  uint16_t frames_done_ = 0;
  std::optional<uint16_t> unconfirmed_;
};

}  // namespace verbshim
