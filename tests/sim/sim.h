#pragma once

// Control of the simulated devices. Every function is thread-safe. A program that only preloads
// the library sets SIM_DEVICES (default 2) and SIM_PERSONALITY (a personality's name).

#include <infiniband/verbs.h>
#include <netinet/in.h>

#include <array>
#include <chrono>
#include <cstdint>

#pragma GCC visibility push(default)
namespace sim {

constexpr int max_devices = 4096;

enum class Link { roce_v2, roce_v1, infiniband, iwarp };

enum class Reset {
  clears,
  fails,       // Once out of RESET the queue pair goes to the error state instead, for good.
  is_ignored,  // From RTS on.
};

// What the device says about SRQs. Only with `honest` does it make one.
enum class SrqClaim { none, without_sges, refused, honest };

struct Personality {
  const char* name = "plain";
  Link link = Link::roce_v2;
  // On InfiniBand: odd and even devices are two subnets, with a router for each direction.
  bool is_routed = false;
  bool has_rc = true;
  bool has_ipv4 = true;  // Otherwise its GIDs are a MAC address that no interface has.
  SrqClaim srq_claim = SrqClaim::none;
  uint32_t max_recv_sge = 8;
  uint32_t max_read_sge = 8;
  bool posts_to_errored_qp = true;
  bool flush_raises_event = true;        // For work posted to a queue pair that has already failed.
  bool flush_needs_state_field = false;  // Such work stays unless ibv_qp::state says ERR.
  std::chrono::microseconds flush_delay{0};
  Reset reset = Reset::clears;
  bool loops_back = true;  // Whether a queue pair that is connected to itself gets its messages.
  bool honours_access_flags = true;
  bool honours_inline = true;
  bool resizes_cq = true;
  bool has_query_qp = true;
  bool has_async_event_op = false;  // Installed by a second call of verbs_set_ops.
  bool has_cq_ex = true;
  bool has_qp_ex = true;
  bool creates_qp_through_ex = false;  // create_qp calls the context's create_qp_ex.
  bool purges_completions = false;     // Those of a queue pair that is reset or destroyed.
  bool is_removable = false;           // Its completion channels can fail as the kernel's do.
};

inline constexpr Personality plain{};
inline constexpr Personality iwarp{.name = "iwarp", .link = Link::iwarp};
inline constexpr Personality irdma{.name = "irdma",
                                   .max_recv_sge = 3,
                                   .max_read_sge = 1,
                                   .flush_needs_state_field = true,
                                   .flush_delay = std::chrono::microseconds(300),
                                   .reset = Reset::fails,
                                   .honours_access_flags = false,
                                   .has_qp_ex = false,
                                   .purges_completions = true};
inline constexpr Personality erdma{.name = "erdma",
                                   .link = Link::iwarp,
                                   .max_recv_sge = 1,
                                   .max_read_sge = 1,
                                   .posts_to_errored_qp = false,
                                   .reset = Reset::is_ignored,
                                   .resizes_cq = false,
                                   .has_cq_ex = false,
                                   .has_qp_ex = false};
inline constexpr Personality mana{.name = "mana",
                                  .posts_to_errored_qp = false,
                                  .honours_inline = false,
                                  .resizes_cq = false,
                                  .has_query_qp = false,
                                  .has_async_event_op = true,
                                  .has_cq_ex = false,
                                  .has_qp_ex = false};
inline constexpr Personality ionic{.name = "ionic",
                                   .flush_raises_event = false,
                                   .resizes_cq = false,
                                   .creates_qp_through_ex = true,
                                   .purges_completions = true};
// A queue pair that is killed on this one takes one of its SRQ's receives with it.
inline constexpr Personality with_srq{
    .name = "with_srq", .srq_claim = SrqClaim::honest, .purges_completions = true};
inline constexpr Personality infiniband{.name = "infiniband", .link = Link::infiniband};
inline constexpr std::array personalities{plain, iwarp, irdma, erdma, mana, ionic};

// Offers sim0, sim1, ... from now on, and clears all faults, limits and totals. Every context must
// have been closed.
void reset(int devices = 2, const Personality& personality = plain);

// Each device is a host of its own at first. This address is also its GID 1.
in_addr address(int device);
// Puts the device in the machine of another, whose listeners on every address then hear it too. It
// reaches only the devices on its own network, and all begin on network 0.
void add_to_machine(int device, int first_device, int network_number);

// Makes the next queue pair of `device` take the first free number from `number` on.
void set_next_qp_number(int device, uint32_t number);

struct Faults {
  uint32_t seed = 1;
  double loss = 0;     // Drops UD and UC messages; RC messages and acknowledgements are resent.
  double delayed = 0;  // The share of messages, the connection manager's too, that are held back.
  std::chrono::microseconds max_delay{200};
  // A link that is down loses acknowledgements too, and holds the first request of each queue pair.
  // That arrives once the link is back, even if its sender has given up or gone.
  bool keeps_packets = false;
};
void set_faults(const Faults& faults);

// A host whose link is down still reaches itself.
void set_link(int device, bool up);
// The same, just before this step of Totals::steps.
void set_link_at(uint64_t step, int device, bool up);
// As when the kernel takes a removable device from its programs: its queue pairs stop with no
// flush, verbs that enter the kernel fail with EIO, and so do reads of its completion channels.
void remove_device(int device);

// Fails up to `count` RC queue pairs that are connected to another host, chosen by the seed, as a
// fatal device error would. Returns how many it found.
int kill_connections(int count);

// Makes the `nth` call from now fail, counting from 1; 0 cancels. All verbs and connection manager
// calls count, except those that poll or release something.
void fail_call(uint64_t nth);
// The same for verbs that destroy or deregister something. They fail with EIO, and do nothing.
void fail_release(uint64_t nth);
// The name of the call that has failed since either of those, or null.
const char* failed_call();

// While this is on, each rdma_connect to the device sleeps, as Soft-iWARP's does for a silent host.
void hold_connects(int device, bool on);

// Registrations past this many bytes, on all devices together, fail with ENOMEM.
void set_locked_memory_limit(uint64_t bytes);

// RC queue pairs past this many on the device fail with ENOMEM.
void set_rc_qp_limit(int device, int64_t count);

struct Usage {
  int64_t pds = 0;
  int64_t mrs = 0;
  int64_t ahs = 0;
  int64_t channels = 0;
  int64_t cqs = 0;
  int64_t qps = 0;
  int64_t rc_qps = 0;
  int64_t srqs = 0;
  int64_t cm_ids = 0;
  int64_t pinned_bytes = 0;
  int64_t abandoned = 0;  // Objects that were still alive when their context was closed.

  bool operator==(const Usage&) const = default;
};
Usage usage(int device);
Usage usage();

// Since reset.
struct Totals {
  uint64_t steps = 0;  // Tries to carry an RC request, its ack, or a connection manager's message.
  uint64_t rc_messages = 0;
  uint64_t ud_messages = 0;
  uint64_t rnr_waits = 0;
  uint64_t held_connects = 0;
  uint64_t connection_requests = 0;
  uint64_t cq_overflows = 0;
  uint64_t async_event_op_calls = 0;
  int64_t most_rc_qps = 0;  // On one device at one time.
};
Totals totals();

}  // namespace sim
#pragma GCC visibility pop
