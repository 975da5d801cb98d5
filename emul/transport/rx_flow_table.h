#pragma once

#include "emul/transport/tx_flow_table.h"

namespace verbshim {

// Owns the table of a pool's receivers. It makes and erases their RxFlows, and delivers each
// message once and in order. It buffers nothing: a message lands in a posted receive, or is refused
// and sent again. The pool's lock guards it. Calls named on_*() return false if the peer broke the
// protocol.
class RxFlowTable {
 public:
  // `recall` ends a raw channel's hold on its receive queue, at once or soon.
  RxFlowTable(Engine& engine, TxScheduler& scheduler, TxFlowTable& tx_flows,
              std::function<void(FrameChannel&)> recall)
      : engine_(engine),
        counters_(engine.counters()),
        scheduler_(scheduler),
        tx_flows_(tx_flows),
        recall_(std::move(recall)) {}

  // Returns false if another receiver has the number.
  bool add(RxEndpoint& receiver) {
    return receivers_.try_emplace(key_of(receiver.service, receiver.number), &receiver).second;
  }
  void remove(const RxEndpoint& receiver) {
    receivers_.erase(key_of(receiver.service, receiver.number));
  }
  [[nodiscard]] RxEndpoint* find(wire::Service service, uint32_t number) const;
  // Forgets its flows, and tells their senders that it has gone. It must have no direct channel.
  void reset(RxEndpoint& receiver);

  [[gnu::noinline]] bool on_open(FrameChannel& channel, const wire::Open& open);
  // For a message or an RTS.
  [[gnu::noinline]] bool on_message(FrameChannel& channel, const wire::Message& message,
                                    std::span<const std::byte> payload);
  // The fast path for plain messages of one stream. Returns whether it took any.
  bool deliver_run(FrameChannel& channel, wire::Reader& reader);
  // The channel's oldest rendezvous receive has completed.
  [[gnu::noinline]] bool on_payload(FrameChannel& channel, const ibv_wc& wc);
  // The channel's queue pair has been destroyed.
  void on_channel_lost(FrameChannel& channel);
  // Parts the channel's streams from their flows, and keeps their memory.
  void unbind_all(FrameChannel& channel);
  // Asks senders that found no receive to go on: those that have one now, or with `all` each of
  // them, so that they hear of a change in what is admitted.
  void resume_starved(bool all);

 private:
  static uint64_t key_of(wire::Service service, uint32_t number) {
    return uint64_t{static_cast<uint8_t>(service)} << 32 | number;
  }
  RxFlow* find_flow(RxEndpoint& receiver, const wire::Open& open);
  void bind(RxStream& stream, RxFlow& flow, const wire::Open& open);
  void unbind(RxStream& stream);
  bool admits(RxStream& stream, const wire::Message& message, uint32_t sequence);
  bool on_rts(RxStream& stream, uint32_t length, const ReceiveQueue::Arrival& arrival,
              uint32_t sequence);
  bool awaits_recall(RxStream& stream);
  void note_steadiness(RxStream& stream, uint32_t weight);
  [[gnu::noinline]] void offer_raw(RxStream& stream);
  void refuse(RxStream& stream, wire::Status status);
  void refuse(RxStream& stream, ReceiveQueue::Outcome outcome);

  Engine& engine_;
  Counters& counters_;
  TxScheduler& scheduler_;
  TxFlowTable& tx_flows_;
  const std::function<void(FrameChannel&)> recall_;
  std::unordered_map<uint64_t, RxEndpoint*> receivers_;  // By service and number.
  List<RxStream, Starved> starved_;
  List<RxFlow, Unbound> unbound_;  // Oldest first.
  size_t flow_count_ = 0;
};

}  // namespace verbshim
