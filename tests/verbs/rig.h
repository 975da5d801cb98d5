#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "tests/support/support.h"
#include "tests/verbs/switchboard.h"

namespace verbshim::test {

constexpr uint32_t kKiB = 1024;
constexpr size_t kMiB = size_t{kKiB} * kKiB;

// How long a test watches for something that must not happen.
constexpr int kQuietMs = 60;

// For tests that let the SRQ run empty, which fails any other sender on a device's own SRQ too.
constexpr LinkSpec kPatientSender{};

// True in the run that checks these tests' expectations against Soft-RoCE's own SRQ.
bool testing_native_srq();

// Picks the specification's value, or Soft-RoCE's where it departs from that and is under test.
template <class T>
T spec_or_soft_roce(T specified, T soft_roce) {
  return testing_native_srq() ? soft_roce : specified;
}

// A context that the plugin leaves alone.
Device open_plain_device();

struct Entry {
  uint64_t id;
  ibv_sge sge;
  std::span<uint8_t> bytes;
};

// Registered memory full of a guard pattern, handed out in pieces with gaps between them.
class Arena {
 public:
  explicit Arena(Buffer buffer);

  // Starts again from the front when the memory runs out.
  Entry take(size_t length);
  // Throws unless the gaps around the entry, and its bytes from `written` on, are untouched.
  static void check_guards(const Entry& entry, size_t written);
  Buffer& buffer() { return buffer_; }

 private:
  Buffer buffer_;
  size_t cursor_ = 0;
  uint64_t taken_ = 0;
};

// A queue pair of the device under test and the plain one that sends to it.
struct Link {
  Qp member;
  Qp sender;
  Ah route;  // UD only.
};

struct Message {
  uint64_t seed;
  uint32_t length;
  uint32_t header;  // Bytes that the device puts before the payload.
  uint32_t qp_num;
};

uint32_t header_size(ibv_qp_type type);
const char* type_name(ibv_qp_type type);

struct RigSpec {
  uint32_t depth = 63;
  uint32_t sges = 1;
  size_t memory = size_t{128} << 10;
  size_t peer_memory = memory;
  ibv_context* context = nullptr;  // For both ends, in place of two of their own.
};

// One SRQ with a CQ and memory, and a peer without the plugin. The memory and the CQ are older than
// the SRQ, as in most programs.
struct Rig {
  explicit Rig(const RigSpec& spec = {});

  // Null CQs in `member` mean the rig's; a null PD likewise. With no path, $TEST_SENDERS chooses
  // how RC is connected: `cm` by rdma_cm with zeroed parameters, `finite` by hand with rnr_retry 0,
  // and otherwise by hand with retries without end.
  using Path = std::optional<LinkSpec>;
  Link link_to(QpSpec member, const Path& path = {}, ibv_pd* pd = nullptr);
  Link link(ibv_qp_type type = IBV_QPT_RC, const Path& path = {});
  std::vector<Link> links(size_t count, ibv_qp_type type = IBV_QPT_RC, const Path& path = {});
  // By rdma_create_qp(), for a rig on the switchboard's context. The member accepts, unless it
  // `calls`.
  [[nodiscard]] Link link_through(Switchboard& board, const rdma_conn_param& parameters = {},
                                  bool calls = false) const;
  // Takes both ends through RESET.
  static void reconnect(const Link& link);
  // The same or, where a reset is final, replaces them.
  void renew(Link& link);
  // Those of these types that the device has.
  [[nodiscard]] std::vector<ibv_qp_type> types(std::vector<ibv_qp_type> wanted) const;

  Entry post(size_t length);
  std::vector<Entry> post_many(size_t count, size_t length);

  // `how` gives the opcode, flags and the like. send() also waits for the sender's success.
  Message start_send(const Link& link, uint32_t length, Send how = {});
  Message send(const Link& link, uint32_t length, const Send& how = {});
  [[nodiscard]] ibv_wc_status sender_status() const;

  // These throw unless the completion reports `message` in `entry`, with every byte right.
  static void check_completion(const ibv_wc& wc, uint64_t id, uint32_t qp_num, uint32_t length);
  static void check_delivery(const ibv_wc& wc, const Entry& entry, const Message& message);
  ibv_wc receive(const Entry& entry, const Message& message) const;
  // Posts an entry and passes one message into it.
  void exchange(const Link& link, uint32_t length = 100);

  // Throws unless the next event is of this type and names this object. A device may
  // report a failure before its LAST_WQE_REACHED.
  void expect_event(ibv_event_type type, const void* object) const;
  // Throws if a completion or an asynchronous event shows up.
  void expect_quiet() const;

  [[nodiscard]] ibv_srq_attr query() const;
  [[nodiscard]] int resize(uint32_t max_wr) const;
  [[nodiscard]] int set_limit(uint32_t limit) const;

  Device device;
  Device peer;
  Arena inbox;
  Arena outbox;
  Channel channel;
  Cq cq;
  Cq peer_cq;
  Srq srq;
  uint64_t messages_sent = 0;
  std::unique_ptr<Switchboard> switchboard;  // Only for TEST_SENDERS=cm.
};

// A chain of receive requests over `sges`, one list each, with ids from `first_id` up.
std::vector<ibv_recv_wr> chain_requests(std::span<std::vector<ibv_sge>> sges, uint64_t first_id);

// A CQ from ibv_create_cq_ex with the fields that every device has.
struct ExtendedCq {
  ExtendedCq(const Device& device, ibv_comp_channel* channel);
  // One batch of at most `most` completions, through the extended interface.
  [[nodiscard]] std::vector<ibv_wc> poll(size_t most) const;

  ibv_cq_ex* extended;
  Cq cq;
};

}  // namespace verbshim::test
