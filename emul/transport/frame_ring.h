#pragma once

#include "emul/device/device.h"
#include "emul/transport/wire.h"

namespace verbshim {

// Owns one RC queue pair, its pinned frames, and the credits of both ends. Each send takes one of
// the peer's receives, in order, so there is never an RNR NAK. The pool's lock guards it. Calls
// that post return false if the device refuses.
class FrameRing {
 public:
  // What a completion is for. A wr_id holds this, the ring's index, and a count of frames.
  enum class Work : uint8_t { receive, frame, rdma, payload, datagram };
  static uint64_t wr_id(uint32_t index, Work work, uint16_t count = 0) {
    return uint64_t{index} << 32 | uint32_t{static_cast<uint8_t>(work)} << 16 | count;
  }
  static Work work_of(const ibv_wc& wc) { return static_cast<Work>(wc.wr_id >> 16 & 0xff); }
  static uint32_t index_of(const ibv_wc& wc) { return wc.wr_id >> 32; }
  static constexpr uint32_t kMaxRequests = 128;  // RDMA and rendezvous payloads in flight.

  // Making and destroying these can sleep, so that is done without the lock.
  struct Resources {
    std::optional<PinnedBuffer> frames;  // `depth` to send, then `depth` to receive.
    Owned<ibv_qp> qp;
  };

  FrameRing(const Device& device, uint32_t table_index, uint8_t frames)
      : index(table_index), depth(frames), device_(device) {}

  const uint32_t index;
  const uint8_t depth;  // Frames each way; a power of two.

  // `extra` is what the queue pair needs beside its frames.
  [[nodiscard]] Resources create(ibv_pd* pd, ibv_cq* cq, ibv_qp_cap extra) const;
  // Takes them, with the queue pair in INIT or later, and posts every frame's receive.
  bool start(Resources made);
  Resources& resources() { return resources_; }
  [[nodiscard]] ibv_qp* qp() const { return resources_.qp.get(); }
  // Makes the device let go of the program's buffers, by failing the queue pair.
  void stop_requests();

  // Sends that the peer has a receive for, those that a CTS has claimed included.
  [[nodiscard]] uint16_t credits() const { return peer_posted_ - sent_; }
  // The same for the peer, by what it has been told.
  [[nodiscard]] uint16_t peer_credits() const { return announced_ - received_; }
  [[nodiscard]] bool has_credit_to_return() const { return posted_ != announced_; }
  // Takes the peer's count of receives. Returns false if it is impossible.
  bool take_credit(uint16_t posted);
  [[nodiscard]] uint16_t sent() const { return sent_; }
  [[nodiscard]] uint16_t posted() const { return posted_; }
  [[nodiscard]] uint16_t received() const { return received_; }

  [[nodiscard]] bool has_free_frame() const {
    return uint16_t(frames_sent_ - frames_done_) < depth;
  }
  [[nodiscard]] bool all_frames_done() const { return frames_sent_ == frames_done_; }
  [[nodiscard]] std::byte* next_frame() const { return sending_.next; }
  // Writes the header, and sends `bytes` of the next frame. Every few frames are signalled anyway.
  bool send_frame(uint32_t bytes, uint8_t data_seen, uint8_t flags, bool signalled);
  [[nodiscard]] uint16_t frames_sent() const { return frames_sent_; }
  // Whether the device has completed the frames up to this count.
  [[nodiscard]] bool is_done(uint16_t count) const {
    return uint16_t(frames_sent_ - count) >= uint16_t(frames_sent_ - frames_done_);
  }
  void on_frames_done(uint16_t count) { frames_done_ = count; }
  // For RDMA and rendezvous payloads.
  bool post_request(ibv_send_wr wr, Work work);
  void on_request_done() { --requests_; }
  [[nodiscard]] uint32_t requests() const { return requests_; }

  // Each completed receive is taken by one of these two.
  void take_payload() { ++received_; }
  const std::byte* take_frame() {
    ++received_;
    --frames_posted_;
    return taking_.advance();
  }
  [[nodiscard]] uint32_t frames_posted() const { return frames_posted_; }
  bool post_frame_receive();
  bool post_payload_receive(std::span<ibv_sge> sges);

 private:
  // Goes round `depth` frames.
  struct Cursor {
    std::byte* next = nullptr;
    std::byte* first = nullptr;
    std::byte* last = nullptr;

    std::byte* advance() {
      return std::exchange(next, next == last ? first : next + wire::kFrameBytes);
    }
  };

  const Device& device_;
  Resources resources_;
  Cursor sending_;
  Cursor posting_;
  Cursor taking_;
  ibv_sge send_sge_{};
  ibv_send_wr send_wr_{};
  ibv_sge recv_sge_{};
  ibv_recv_wr recv_wr_{};
  uint32_t frames_posted_ = 0;  // Receives for frames that have not been taken.
  uint32_t requests_ = 0;

  // These count from the start of the connection, and wrap.
  uint16_t sent_ = 0;         // Frames and payloads.
  uint16_t peer_posted_ = 0;  // The peer's receives, as it last said.
  uint16_t posted_ = 0;       // This end's receives.
  uint16_t announced_ = 0;    // Those of them that the peer has been told of.
  uint16_t received_ = 0;     // Those of them that have been taken.
  uint16_t frames_sent_ = 0;
  uint16_t frames_done_ = 0;  // Those that the device has completed, which may be written again.
};

}  // namespace verbshim
