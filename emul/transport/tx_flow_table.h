#pragma once

#include "emul/transport/datagram_peers.h"
#include "emul/transport/path_table.h"
#include "emul/transport/ud_fallback.h"

namespace verbshim {

// Owns the lists of a pool's sending flows, and makes every change of a flow's state. The pool's
// lock guards it.
class TxFlowTable {
 public:
  // Returns an open shared channel that has room for the flow, or null.
  using FindChannel = std::function<FrameChannel*(const TxFlow&)>;

  TxFlowTable(const DeviceContext& ctx, Housekeeping& housekeeping, TxScheduler& scheduler,
              UdFallback& ud, DatagramPeers& datagram_peers, PathTable& paths,
              FindChannel find_channel)
      : ctx_(ctx),
        housekeeping_(housekeeping),
        scheduler_(scheduler),
        ud_(ud),
        datagram_peers_(datagram_peers),
        paths_(paths),
        find_channel_(std::move(find_channel)) {}

  // The flows that need a channel, oldest first.
  List<TxFlow, Queued> waiting;
  List<TxFlow, Offered> offered;

  // Flows and their channels (tx_flow_table.cpp).

  // Makes the flow at first need, and adds the path to it.
  TxFlow& flow_to(TxEndpoint& sender, const Path& path, uint32_t number);
  // The flow has something to send.
  void schedule(TxFlow& flow) {
    if (flow.state != TxFlow::State::open) [[unlikely]] {
      return find_channel_for(flow);
    }
    FrameChannel& channel = *flow.channel;
    channel.ready.push_back(flow);
    if (channel.direct || channel.wants_data()) scheduler_.ready.push_back(channel);
  }
  // Gives the flow a stream on a shared channel that is open already, or else lets it use
  // datagrams. Returns false if neither is possible.
  bool try_to_join(TxFlow& flow);
  void attach(TxFlow& flow, FrameChannel& channel);
  void detach(TxFlow& flow);
  void wait_for_channel(TxFlow& flow);
  // The flow leaves datagrams, and sends what is unacknowledged again on a connection.
  void move_to_connection(TxFlow& flow);
  [[gnu::noinline]] void on_raw_offer(FrameChannel& channel, const wire::RawOffer& offer);
  // Once its next channel is open, the flow starts nothing more on this one, and moves when
  // drained.
  [[gnu::noinline]] void try_to_move(TxFlow& flow);
  // Breaks a channel that is being made. Its initiator keeps its place among those that wait.
  TxFlow& abandon_attempt(FrameChannel& channel);
  // The channel's queue pair has been destroyed. Its flows send their messages again on another.
  void on_channel_lost(FrameChannel& channel);
  // The flow tries its host's next path, and so do those that wait for the same pool. Returns false
  // if it has no other path, or has left this one already.
  bool avoid_path(TxFlow& flow, const RailPath& failed);
  // A peer has said who it is, so a reply needs no handshake of its own.
  void learn(TxEndpoint& sender, const PeerKey& key, uint64_t incarnation, uint64_t pool);
  // Acts on the timers that have expired, and frees the flows that are idle.
  void check_timers(Time now);

  // Acks and failures (tx_flow_acks.cpp).

  // Completes the messages before `sequence`. Returns whether there were any.
  bool acknowledge(TxFlow& flow, uint32_t sequence);
  // The unacknowledged messages will be sent again.
  static void rewind(TxFlow& flow);
  // Returns false for an ack that breaks the protocol.
  bool on_ack(FrameChannel& channel, const wire::Ack& ack);
  // The receiver is alive and takes nothing. Returns false if the sender will not wait for it.
  bool stall(TxFlow& flow, wire::Status status, uint32_t rnr_timer);
  // Fails the first unsent WQE. Nothing may be in flight.
  void fail_front(TxFlow& flow, ibv_wc_status status);
  // Fails every WQE, and leaves the flow idle.
  void fail(TxFlow& flow, ibv_wc_status status);
  // The peer cannot be reached. The flow fails, or goes on as plain UD where that is allowed.
  void give_up(TxFlow& flow, const char* why);
  // Completes all of the sender's WQEs as flushed.
  void flush(TxEndpoint& sender);
  // The device lets go of them likewise, and they never complete.
  void discard(TxEndpoint& sender);

 private:
  [[gnu::noinline]] void find_channel_for(TxFlow& flow);
  void check_timers(TxFlow& flow, Time now);
  [[gnu::noinline]] bool on_stop(TxFlow& flow, const wire::Ack& ack);
  void leave_channel(TxFlow& flow);
  void cancel_move(TxFlow& flow);

  const DeviceContext& ctx_;
  Housekeeping& housekeeping_;
  TxScheduler& scheduler_;
  UdFallback& ud_;
  DatagramPeers& datagram_peers_;
  PathTable& paths_;
  const FindChannel find_channel_;
  List<TxFlow, InTable> flows_;
  uint64_t next_flow_id_ = random_id();
};

}  // namespace verbshim
