#include "emul/transport/rendezvous.h"

namespace verbshim {

bool RendezvousTx::on_cts(const FrameRing& ring, const wire::Cts& cts) {
  const auto ahead = [&](uint16_t position) { return uint16_t(position - ring.sent()); };
  if (cts_.full() || ahead(cts.position) >= ring.credits() ||
      (!cts_.empty() && ahead(cts.position) <= ahead(cts_.back().position))) {
    return false;
  }
  cts_.push_back(cts);
  return true;
}

const char* RendezvousTx::send_payload(FrameRing& ring, const TxFlow* flow) {
  if (flow != nullptr) {
    for (const SendWqe& wqe : flow->unacked) {
      if (wqe.sequence != cts_.front().sequence || wqe.record.kind != wire::Kind::rts) continue;
      cts_.pop_front();
      ibv_send_wr wr = wqe.to_wr(wqe.opcode == IBV_WR_SEND_WITH_INV ? wqe.opcode : IBV_WR_SEND);
      wr.invalidate_rkey = wqe.rkey;
      return ring.post_request(wr, WorkKind::payload) ? nullptr : "the device refused a send";
    }
  }
  return "the peer sent a CTS that answers no RTS";
}

bool RendezvousRx::post(FrameRing& ring, const Receive& receive, Loan& payload) {
  const uint16_t position = ring.posted();
  if (!ring.post_payload_receive({payload.sges.data(), payload.receive.sge_count})) return false;
  receives_.push_back(receive);
  receives_.back().position = position;
  ++unsent_cts_;
  in_use_ = true;
  return true;
}

void RendezvousRx::write_cts(wire::Writer& writer) {
  for (; unsent_cts_ != 0; --unsent_cts_) {
    const Receive& receive = receives_[announced()];
    writer.write(wire::Cts{wire::Kind::cts, 0, receive.position, receive.sequence});
  }
}

bool RendezvousRx::replenish(FrameRing& ring) const {
  // The next RTS takes one receive, and each further one in front of its payload's costs the sender
  // an empty frame. In a stream one more is worth that, since it carries RTSs ahead.
  const uint16_t wanted = !in_use_ ? ring.depth() : receives_.size() > 1 ? 2 : 1;
  // A receive for a frame must come last, or the peer could be left with no credit.
  const bool ends_in_payload = !empty() && uint16_t(receives_.back().position + 1) == ring.posted();
  return ring.fill(std::max<uint32_t>(wanted, ends_in_payload ? ring.frames_posted() + 1 : 0));
}

void RendezvousRx::give_back() {
  for (unsent_cts_ = 0; !empty(); receives_.pop_back()) {
    receives_.back().stream->receiver->queue.give_back(receives_.back().loan);
  }
}

}  // namespace verbshim
