#pragma once

#include "emul/transport/datagram_path.h"
#include "emul/transport/frame_writer.h"
#include "emul/transport/raw_receiver.h"
#include "emul/transport/raw_sender.h"

namespace verbshim {

// Owns the parts that carry reliable flows over frame channels, and routes work and completions to
// them. It neither makes nor ends a connection. The pool's lock guards it.
class Transport {
 public:
  // Hears that a peer's flow opens on a channel, where the two hosts have several paths.
  using OnOpen = std::function<void(const FrameChannel&, const wire::Open&)>;

  Transport(Engine& engine, TxFlowTable::FindChannel find_channel, OnOpen on_open);

  const uint64_t pool_id = random_id();
  Housekeeping housekeeping;
  TxScheduler scheduler;
  UdFallback ud;
  DatagramPeers datagram_peers{pool_id};
  PathTable paths;
  TxFlowTable tx_flows;
  FrameWriter writer;
  RxFlowTable rx_flows;
  RawSender raw_sender;
  RawReceiver raw_receiver;
  DatagramPath datagrams;

  // Gives the flow a WQE. `is_last` says that the program is posting nothing behind it.
  [[gnu::always_inline]] void enqueue(TxFlow& flow, SendWqe& wqe, bool is_last) {
    VERBSHIM_ASSERT(engine_.polling().lock.is_held());
    wqe.sequence = flow.peer.next_sequence;
    // RDMA takes no sequence number, unless a message follows it.
    if ((wqe.traits & SendWqe::kRdma) == 0 || wqe.opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
      ++flow.peer.next_sequence;
    }
    const bool was_empty = flow.unsent.empty();
    if (was_empty && flow.state == TxFlow::State::open &&
        (flow.channel->raw ? raw_sender.send_alone(flow, wqe)
                           : is_last && writer.send_alone(flow, wqe))) {
      return;
    }
    const bool ends_run = !was_empty && !flow.unsent.back().signalled && wqe.signalled;
    flow.unsent.push_back(wqe);
    // Behind others it is scheduled already, unless it makes a frame worth sending.
    const bool fills_frame =
        flow.state == TxFlow::State::open && flow.channel->add_backlog(wqe.record.length, ends_run);
    if (was_empty || fills_frame) tx_flows.schedule(flow);
  }
  // Sends what is worth sending now, and hands out the completions that are due.
  void transmit(bool flush_acks = false) {
    VERBSHIM_ASSERT(engine_.polling().lock.is_held());
    if (!scheduler.ready.empty() || !scheduler.completed.empty() ||
        scheduler.has_unconnected_flows) {
      transmit_now(flush_acks);
    }
  }
  // Runs `take_completions` and then transmits, while the program's completions go to `output`.
  template <typename Take>
  void during_poll(PollOutput& output, Take take_completions) {
    const ScopeExit done([this] { scheduler.output = &no_output_; });
    scheduler.output = &output;
    take_completions();
    // With no program in a poll, no reply is about to be posted.
    transmit(scheduler.release_acks(output.cq != nullptr));
    scheduler.publish();
  }
  void on_completion(FrameChannel& channel, const ibv_wc& wc);

 private:
  class RecordVisitor;

  void transmit_now(bool flush_acks);
  void on_receive(FrameChannel& channel, const ibv_wc& wc);
  bool on_frame(FrameChannel& channel, const ibv_wc& wc);
  [[gnu::noinline]] bool replenish(FrameChannel& channel);
  [[gnu::noinline]] void distrust(FrameChannel& channel);

  [[gnu::noinline]] bool on_extension(FrameChannel& channel, wire::Kind kind, wire::Reader body);
  bool on_standby_extension(FrameChannel& channel, wire::Kind kind, wire::Reader body);

  Engine& engine_;
  const OnOpen on_open_;
  PollOutput no_output_;
};

}  // namespace verbshim
