#include "emul/transport/frame_channel.h"

#include "common/log.h"

namespace verbshim {

void FrameChannel::fail(const char* why) {
  if (is_broken()) return;
  enter(State::broken);
  if (why != nullptr) {
    log(LogLevel::info, "%s: the connection with %s broke: %s", ring.device().name(),
        path.route.remote.text().c_str(), why);
  }
  housekeeping_.request();
}

void FrameChannel::fail_with(ibv_wc_status status) {
  if (status == IBV_WC_RETRY_EXC_ERR) is_unreachable = true;
  fail(ibv_wc_status_str(status));
}

void FrameChannel::write_extensions(wire::Writer& writer) {
  wire::Reader reader(extensions_);
  for (wire::Extension next{}; reader.peek(next) && sizeof(next) + next.length <= writer.room();) {
    const size_t bytes = sizeof(next) + next.length;
    memcpy(writer.next(), reader.skip(bytes), bytes);
    writer.skip(bytes);
  }
  extensions_.erase(extensions_.begin(), extensions_.end() - static_cast<ptrdiff_t>(reader.left()));
}

void FrameChannel::count_data_frame(uint64_t messages) {
  ++data_sent;
  if (messages >= kEagerFrames) {
    streaming = kEagerFrames;
  } else if (streaming != 0) {
    --streaming;
  }
}

void FrameChannel::write_acks(wire::Writer& writer) {
  // The header's count of receives covers these, so they cannot wait for another frame.
  if (rendezvous_rx.has_unsent_cts()) rendezvous_rx.write_cts(writer);
  while (!acks_due.empty() && writer.room() >= sizeof(wire::Ack)) {
    RxStream& stream = acks_due.pop_front();
    wire::Ack ack{wire::Kind::ack, wire::Status::ok, stream.id,
                  stream.flow != nullptr ? stream.flow->expected : stream.next, stream.window};
    // A stop acknowledges all that came before it, so it waits for the payloads.
    if (stream.stop != wire::Status::ok && !stream.stop_sent && rendezvous_rx.empty()) {
      stream.stop_sent = true;
      ack.status = stream.stop;
      ack.window = stream.admission.rnr_timer;
      if (stream.resume) acks_due.push_back(stream);
    }
    writer.write(ack);
    if (stream.offers_raw) [[unlikely]] {
      stream.offers_raw = false;
      writer.write_extension(wire::Kind::raw_offer,
                             wire::RawOffer{stream.id, stream.admission.qkey});
    }
  }
}

bool FrameChannel::send_frame(const wire::Writer& frame) {
  const uint8_t header_flags = flags;
  const bool signalled = flags != 0 || must_confirm_;
  if (signalled) [[unlikely]] {
    flags_sent = flags &= ~wire::FrameHeader::kPing;
    if (std::exchange(must_confirm_, false)) unconfirmed_ = ring.frames_sent() + 1;
  }
  data_unanswered = 0;
  // A full frame may have left records behind.
  must_send = !acks_due.empty() || !extensions_.empty();
  if (ring.send_frame(frame, data_seen, header_flags, signalled)) return true;
  fail("the device refused a send");
  return false;
}

}  // namespace verbshim
