#pragma once

#include "emul/transport/frame_srq.h"
#include "emul/transport/send_queue.h"
#include "emul/transport/standby_keys.h"

namespace verbshim {

// Owns one RC queue pair, the frames that it has taken from a slab, and the credits of both ends.
// Each send takes one of the peer's receives, in order. The pool's lock guards it. Calls that post
// return false if the device refuses.
//
// A short frame is sent from one of the ring's own slots, so that acks never wait for memory. A
// long one is the slab's, and is signalled so that it goes back at once.
class FrameRing {
 public:
  static constexpr uint32_t kMaxRequests = 128;   // RDMA and payloads in flight.
  static constexpr uint32_t kMaxPreposted = 512;  // The program's receives, on a raw connection.
  static constexpr uint32_t kInlineBytes = 96;    // A 64-byte message and an ack, in a frame.
  static constexpr uint8_t kSlots = wire::kMaxDepth;
  static constexpr uint32_t kSlotBytes = wire::kFrameBytes / kSlots;

  FrameRing(const Device& device, uint32_t table_index) : index(table_index), device_(device) {}

  const uint32_t index;
  uint32_t max_inline = 0;  // Bytes. It is set before the ring starts.
  // On a standby, a direct connection posts the program's buffers with these keys.
  std::unique_ptr<MirroredKeys> keys;

  // The free frames that attach() needs.
  static uint32_t frames_needed(bool has_srq) { return has_srq ? 1 : 1 + wire::kMinDepth; }
  // Without an SRQ, the ring receives into frames of its own.
  void attach(FrameSlab& slab, FrameSrq* srq);
  // Takes the queue pair, in INIT or later, and posts the first receives.
  bool start(Owned<ibv_qp> qp, uint8_t receives = wire::kMinDepth);
  Owned<ibv_qp> release_qp() { return std::move(qp_); }
  // Gives every frame back. The queue pair has been destroyed.
  void detach();
  [[nodiscard]] const Device& device() const { return device_; }
  [[nodiscard]] ibv_qp* qp() const { return qp_.get(); }
  [[nodiscard]] FrameSlab* slab() const { return slab_; }
  [[nodiscard]] FrameSrq* srq() const { return srq_; }

  // The receives that it keeps posted for frames.
  [[nodiscard]] uint8_t depth() const { return depth_; }
  // Without an SRQ, the slab has the free frames for a greater depth. A lesser one is reached as
  // frames arrive.
  void set_depth(uint8_t depth);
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
    return uint16_t(frames_sent_ - frames_done_) < kSlots;
  }
  [[nodiscard]] bool all_frames_done() const { return frames_sent_ == frames_done_; }
  // These two start the next frame. The second gives a short one if the slab has none.
  [[nodiscard]] wire::Writer short_frame() const { return {next_slot(), kSlotBytes}; }
  [[nodiscard]] wire::Writer long_frame() const {
    return slab_->free() != 0 ? wire::Writer(slab_->top().data, wire::kFrameBytes) : short_frame();
  }
  // Writes the header, and sends the frame. Every few frames are signalled anyway.
  bool send_frame(const wire::Writer& frame, uint8_t data_seen, uint8_t flags, bool signalled);
  [[nodiscard]] uint16_t frames_sent() const { return frames_sent_; }
  // Whether the device has completed the frames up to this count.
  [[nodiscard]] bool is_done(uint16_t count) const {
    return uint16_t(frames_sent_ - count) >= uint16_t(frames_sent_ - frames_done_);
  }
  // Returns whether a frame went back to the slab.
  bool on_frames_done(uint16_t count);
  // For RDMA and rendezvous payloads.
  bool post_request(ibv_send_wr wr, WorkKind kind);
  // The same for a bare message. No frame follows one. `flags` may add IBV_SEND_INLINE.
  bool post_raw(const SendWqe& wqe, unsigned flags) {
    send_wr_.wr_id = make_wr_id(index, WorkKind::raw_send);
    send_wr_.sg_list = wqe.sges;
    send_wr_.num_sge = wqe.sge_count;
    send_wr_.opcode = wqe.opcode;
    send_wr_.send_flags = IBV_SEND_SIGNALED | flags;
    send_wr_.imm_data = wqe.record.immediate;
    ibv_send_wr* bad = nullptr;
    if (device_.ops.post_send(qp(), &send_wr_, &bad) != 0) return false;
    ++requests_;
    return true;
  }
  void on_request_done() { --requests_; }
  [[nodiscard]] uint32_t requests() const { return requests_; }

  // Each completed receive is taken by one of these two.
  void take_payload() { ++received_; }
  const std::byte* take_frame(const ibv_wc& wc) {
    ++received_;
    --frames_posted_;
    if (srq_ != nullptr) return srq_->data_of(wc);
    return (own_[own_end_++ % kSlots] = own_[own_taken_++ % kSlots]).data;
  }
  [[nodiscard]] uint32_t frames_posted() const { return frames_posted_; }
  bool post_frame_receive();
  // Posts until `wanted` are posted, and gives back the frames beyond the depth.
  [[gnu::noinline]] bool fill(uint32_t wanted);
  bool post_payload_receive(std::span<ibv_sge> sges);

 private:
  [[nodiscard]] std::byte* next_slot() const {
    return slots_.data + size_t{frames_sent_} % kSlots * kSlotBytes;
  }

  const Device& device_;
  Owned<ibv_qp> qp_;
  FrameSlab* slab_ = nullptr;
  FrameSrq* srq_ = nullptr;
  Frame slots_;
  std::array<Frame, kSlots> long_frames_{};  // Those in flight, by the count of frames.
  // Its frames for receiving, by counts that wrap: first those that are posted, then the rest.
  std::array<Frame, kSlots> own_{};
  uint8_t own_taken_ = 0;
  uint8_t own_posted_ = 0;
  uint8_t own_end_ = 0;
  uint8_t depth_ = 0;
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
