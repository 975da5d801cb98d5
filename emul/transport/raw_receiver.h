#pragma once

#include "emul/srq/reservation.h"
#include "emul/transport/rx_flow_table.h"

namespace verbshim {

// The passive end of raw channels. It owns the list of those for which a receive queue is reserved,
// and keeps that queue's oldest entries posted on each. A reservation ends once its channel is
// broken and the device has let go of the entries. The pool's lock guards it.
class RawReceiver {
 public:
  RawReceiver(Engine& engine, Housekeeping& housekeeping, TxScheduler& scheduler,
              RxFlowTable& flows)
      : engine_(engine),
        counters_(engine.counters()),
        housekeeping_(housekeeping),
        scheduler_(scheduler),
        flows_(flows) {}

  // Follows the channel's first frame, which should have opened a stream.
  [[gnu::noinline]] void begin(FrameChannel& channel);
  // For a receive that has succeeded. Returns false unless it is a message that was expected.
  [[gnu::always_inline]] inline bool deliver(FrameChannel& channel, const ibv_wc& wc,
                                             PollOutput& output);
  [[gnu::noinline]] void on_completion(FrameChannel& channel, const ibv_wc& wc);
  void on_receives_posted();
  // Breaks the channel and fails its queue pair. The first flush ends the reservation.
  [[gnu::noinline]] void recall(FrameChannel& channel);
  static bool is_reserving(const FrameChannel& channel) {
    return List<FrameChannel, Preposting>::holds(channel);
  }
  // The device is done with the channel's receives.
  void end(FrameChannel& channel);
  // Recalls the queues for which a plain datagram waits.
  void recall_contended();

 private:
  using Reservation = ReceiveQueue::Reservation;

  // Returns false if none is posted, and none can be.
  [[gnu::noinline]] bool prepost(FrameChannel& channel, Reservation& queue);

  Engine& engine_;
  Counters& counters_;
  Housekeeping& housekeeping_;
  TxScheduler& scheduler_;
  RxFlowTable& flows_;
  List<FrameChannel, Preposting> channels_;
  std::atomic<bool> any_contended_{false};  // Set under a receive queue's lock alone.
};

inline bool RawReceiver::deliver(FrameChannel& channel, const ibv_wc& wc, PollOutput& output) {
  if (wc.opcode != IBV_WC_RECV || !is_reserving(channel)) return false;
  const RxStream& stream = *channel.rx_streams.front();
  ibv_wc completion = stream.completion;
  completion.byte_len += wc.byte_len;
  if ((wc.wc_flags & IBV_WC_WITH_IMM) != 0) {
    completion.wc_flags |= IBV_WC_WITH_IMM;
    completion.imm_data = wc.imm_data;
  }
  ++stream.flow->expected;
  counters_.messages_received.add();
  channel.carried = true;
  {
    Reservation queue(stream.receiver->queue);
    RecvWqeQueue& entries = queue.entries;
    completion.wr_id = entries.front().wr_id;
    if (stream.completion.byte_len != 0) {
      // It could be written when it was posted, so the program has deregistered it since.
      if (std::byte* head = queue.locate_head(entries.front(), kGrhBytes)) [[likely]] {
        memcpy(head, channel.grh.data(), kGrhBytes);
      } else {
        completion.status = IBV_WC_LOC_PROT_ERR;
      }
    }
    entries.consume_preposted();
    stream.receiver->cq.emit(output, completion, Solicited::no);
    // Entries are posted in batches, while plenty are left on the device.
    if (entries.preposted() > channel.refill_at || prepost(channel, queue)) return true;
  }
  recall(channel);
  housekeeping_.request();
  return true;
}

}  // namespace verbshim
