#pragma once

#include <vector>

#include "emul/srq/recv_wqe_queue.h"
#include "emul/transport/wire.h"
#include "emul/transport/wr_id.h"

namespace verbshim {

// Owns a pool's own UD queue pair and its buffers. Making and destroying it can sleep. In between
// the pool's lock guards it. A post that the device refuses is a lost datagram.
class DatagramSocket {
 public:
  static constexpr uint32_t kSends = 64;
  static constexpr uint32_t kReceivesInAChunk = 32;
  static constexpr uint32_t kMaxReceives = 256;
  static constexpr uint32_t kCqEntries = kSends + kMaxReceives;
  static constexpr uint32_t kReceiveBytes = kGrhBytes + wire::kMaxDatagram;
  static constexpr size_t kChunkBytes = size_t{kReceivesInAChunk} * kReceiveBytes;

  DatagramSocket(const Device& device, ibv_pd* pd, ibv_cq* cq, uint8_t port_num);

  const uint8_t port;

  [[nodiscard]] uint32_t qp_num() const { return qp_->qp_num; }
  [[nodiscard]] size_t send_bytes() const { return sends_.size(); }

  [[nodiscard]] uint32_t receives() const { return chunks_.size() * kReceivesInAChunk; }
  void add_receives(PinnedBuffer chunk);
  [[nodiscard]] std::span<const std::byte> datagram_of(const ibv_wc& wc) const {
    return {buffer(count_of(wc)) + kGrhBytes,
            std::clamp(wc.byte_len, kGrhBytes, kReceiveBytes) - kGrhBytes};
  }
  void post_receive(uint16_t number);

  [[nodiscard]] uint32_t free_sends() const { return kSends - uint16_t(sent_ - done_); }
  // Where the next datagram is written. There is a free send.
  [[nodiscard]] std::byte* next_send() const {
    return sends_.data() + size_t{sent_} % kSends * wire::kMaxDatagram;
  }
  void send(uint32_t bytes, ibv_ah* ah, uint32_t qp_num);
  void on_sent(const ibv_wc& wc) { done_ = count_of(wc); }

 private:
  [[nodiscard]] std::byte* buffer(size_t number) const {
    return chunks_[number / kReceivesInAChunk].data() + number % kReceivesInAChunk * kReceiveBytes;
  }

  const Device& device_;
  PinnedBuffer sends_;
  std::vector<PinnedBuffer> chunks_;
  Owned<ibv_qp> qp_;
  uint16_t sent_ = 0;  // These two wrap.
  uint16_t done_ = 0;
};

}  // namespace verbshim
