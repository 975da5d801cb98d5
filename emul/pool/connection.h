#pragma once

#include "emul/cm/connection_manager.h"
#include "emul/transport/path_table.h"

namespace verbshim {

// A frame channel, with all that it takes to make and end it. The pool's lock guards it, but for
// `id`, which only its own steps touch.
struct Connection : FrameChannel {
  using FrameChannel::FrameChannel;

  ConnectionManager::Key key = 0;  // It is never used again, so a late event finds nothing.
  CmId id;
  wire::Hello hello;                      // What was asked, by either end.
  std::optional<wire::Answer> rejection;  // Of a peer's request; it is sent at the destruction.
  std::optional<ibv_sa_path_rec> return_path;  // In place of the kernel's, at the passive end.
  ibv_mtu mtu = IBV_MTU_256;
  const TxEndpoint* owner = nullptr;  // At the active end of a direct one, whose PD it is in.
  PeerHost* probed = nullptr;         // For a probe, which carries nothing and never opens.
  uint32_t qp_num = 0;                // Zero until it has a queue pair.
  ibv_pd* pd = nullptr;               // Of its queue pair and frames.
  std::optional<size_t> cq;           // The internal CQ in which it has claimed entries.
  uint8_t peer_reads = 0;             // The RDMA reads that a requester wants in flight.
  bool has_slot = false;              // It counts against pool_size.
  bool has_opened = false;
  bool is_being_destroyed = false;
  bool has_datagram_setup = false;  // The DatagramSetup has seen to its peer.
  bool is_path_noted = false;       // The PathMonitor has seen that it opened.
  // The FrameBalancer writes these two.
  bool is_changing_depth = false;
  std::optional<uint16_t> waited_at_frame;  // Its count of frames, if it was waiting for the slab.

  Time since{};            // When it entered its state; while held, when the peer began to wait.
  Time deadline = kNever;  // For its slot, the peer's answer, or the peer's first frame.
  Time linger_until = kNever;  // Set by a Linger that has waited for its confirmation.
  // The Watchdog writes these.
  Time last_heard{};
  Time last_carried{};
  bool has_carried = false;  // Data, ever.
  Time last_ping{};
  Time flush_deadline = kNever;  // For the device's last completions, once it is broken.

  // The RDMA reads that it has in flight at most, each way.
  [[nodiscard]] uint8_t max_reads() const {
    constexpr int kMaxReads = 16;
    const ibv_device_attr& limits = ring.device().limits();
    return static_cast<uint8_t>(
        std::min({kMaxReads, limits.max_qp_rd_atom, limits.max_qp_init_rd_atom}));
  }
  // The feature bits that its path allows. Only the programs' own devices know their windows.
  [[nodiscard]] uint8_t usable_features() const {
    if (!is_rerouted()) return wire::kFeatures;
    const bool target_is_on_standby = active ? path.route.remote != route.remote : path.rail != 0;
    return target_is_on_standby ? wire::kStandby : wire::kStandby | wire::kInvalidates;
  }
  [[nodiscard]] bool is_probe() const { return probed != nullptr; }
  [[nodiscard]] bool may_have_refused_rdma() const { return target != nullptr && !raw; }
  // Whether `target` has taken back something that it allowed this connection.
  [[nodiscard]] bool is_outdated() const {
    if (target == nullptr) return false;
    const Admission admission = target->admit(hello.recv_qpn, hello.source);
    return admission.status != wire::Status::ok || (raw && admission.qkey != rdma_qkey) ||
           (access & ~wire::Answer::kWrongQkey & ~admission.access_for(hello)) != 0;
  }
};

}  // namespace verbshim
