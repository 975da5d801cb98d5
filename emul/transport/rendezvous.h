#pragma once

#include "emul/transport/endpoints.h"
#include "emul/transport/frame_ring.h"

namespace verbshim {

// A large message goes by rendezvous, on a direct channel. The sender asks with an RTS, the
// receiver posts the program's own buffer on the queue pair and answers with a CTS, and the
// sender's device sends straight into it. The pool's lock guards both ends' state.

// Owns the CTSs whose payloads have not been sent yet.
class RendezvousTx {
 public:
  // Until this is called it refuses every CTS.
  void enable() { cts_.set_capacity(wire::kMaxRts); }
  [[nodiscard]] size_t pending() const { return cts_.size(); }
  // Returns false for a CTS that breaks the protocol.
  bool on_cts(const FrameRing& ring, const wire::Cts& cts);
  // Whether the ring's next send must be a payload.
  [[nodiscard]] bool is_due(const FrameRing& ring) const {
    return !cts_.empty() && cts_.front().position == ring.sent();
  }
  // Sends that payload. Returns why it cannot, or null.
  const char* send_payload(FrameRing& ring, const TxFlow* flow);

 private:
  boost::circular_buffer<wire::Cts> cts_;
};

// Owns the program's receives while they are posted on the ring, oldest first.
class RendezvousRx {
 public:
  struct Receive {
    Loan loan;
    RxStream* stream;
    ibv_wc completion;
    uint32_t sequence;
    uint32_t length;    // Bytes.
    uint16_t position;  // In the ring's count of receives.
    Solicited solicited;
  };

  // Until this is called it is always full.
  void enable(uint32_t max_sge) {
    receives_.set_capacity(wire::kMaxRts);
    max_sge_ = max_sge;
  }
  [[nodiscard]] uint32_t max_sge() const { return max_sge_; }
  [[nodiscard]] const boost::circular_buffer<Receive>& receives() const { return receives_; }
  [[nodiscard]] bool empty() const { return receives_.empty(); }
  // Those whose CTS has been sent.
  [[nodiscard]] uint32_t announced() const { return receives_.size() - unsent_cts_; }
  [[nodiscard]] bool has_unsent_cts() const { return unsent_cts_ != 0; }
  // Whether the peer's last message came this way.
  [[nodiscard]] bool is_in_use() const { return in_use_; }
  void note_eager_message() { in_use_ = false; }

  // Posts `payload`, which is the part of the receive that the device must write.
  bool post(FrameRing& ring, const Receive& receive, Loan& payload);
  void write_cts(wire::Writer& writer);
  // Whether the ring's next completed receive is the oldest of these.
  [[nodiscard]] bool is_next(const FrameRing& ring) const {
    return !receives_.empty() && receives_.front().position == ring.received();
  }
  void pop_front() { receives_.pop_front(); }
  // Posts as many receives for frames as are useful now.
  [[gnu::noinline]] bool replenish(FrameRing& ring) const;
  // Returns them all to their queue. The device must be done with them.
  void give_back();

 private:
  boost::circular_buffer<Receive> receives_;
  uint32_t unsent_cts_ = 0;  // The youngest receives, whose CTS has not been sent.
  uint32_t max_sge_ = 1;
  bool in_use_ = false;
};

}  // namespace verbshim
