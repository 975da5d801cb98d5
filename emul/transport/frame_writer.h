#pragma once

#include "emul/transport/tx_flow_table.h"

namespace verbshim {

// Turns flows' WQEs into frames, RDMA requests and rendezvous payloads. Its state is the sending
// half of each FrameChannel, and the poll context's MR cache. The pool's lock guards it.
class FrameWriter {
 public:
  FrameWriter(Engine& engine, TxScheduler& scheduler, TxFlowTable& flows)
      : mr_cache_(engine.polling().mr_cache),
        counters_(engine.counters()),
        scheduler_(scheduler),
        flows_(flows) {}

  // The fast path for an open flow's message with nothing before it, which gets a frame at once and
  // enters no queue. Returns whether it was sent.
  bool send_alone(TxFlow& flow, SendWqe& wqe);
  // Sends all that the channel may send now. Acks alone get a frame only with `flush_acks`.
  [[gnu::noinline]] void send(FrameChannel& channel, bool flush_acks);
  // For RDMA and rendezvous payloads.
  [[gnu::noinline]] void on_request_done(FrameChannel& channel, const ibv_wc& wc);

 private:
  bool send_payload(FrameChannel& channel);
  bool write_flows(FrameChannel& channel, wire::Writer& writer);
  bool write_messages(TxFlow& flow, wire::Writer& writer, bool& wrote);
  bool write_run(TxFlow& flow, wire::Writer& writer);
  const std::byte* fast_payload(const TxEndpoint& sender, const SendWqe& wqe);
  std::optional<wire::Kind> next_message(TxFlow& flow);
  bool post_rdma(TxFlow& flow);

  MrCacheEntry& mr_cache_;
  Counters& counters_;
  TxScheduler& scheduler_;
  TxFlowTable& flows_;
};

}  // namespace verbshim
