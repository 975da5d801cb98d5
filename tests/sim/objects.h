#pragma once

// The provider's objects. As with a real vendor, each starts with the public struct.

#include "tests/sim/network.h"

namespace sim {

constexpr uint32_t max_sge = 8;
constexpr uint32_t max_inline = 512;
constexpr uint32_t max_queue_depth = 32768;
constexpr int max_cq_entries = (1 << 22) - 1;
constexpr uint32_t max_message = 1U << 31;
constexpr uint32_t mtu_bytes = 4096;
constexpr uint8_t max_reads = 16;

struct Object {
  Object() = default;
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;
  virtual ~Object() = default;
  // Undoes creation. Returns false, having done nothing, while something depends on the object.
  virtual bool release() = 0;
};

struct Context {
  EventPipe async_events{16};
  Handles<Object> objects;
};
Context& state_of(ibv_context* context);

// Puts a `T` into a context's table without disturbing its layout.
template <class T>
struct Owned final : Object {
  T item{};
  bool release() override { return item.release(); }
};

template <class T, class Public = T>
T& create(ibv_context* context) {
  auto owned = std::make_unique<Owned<T>>();
  T& item = owned->item;
  auto& header = reinterpret_cast<Public&>(item);
  header.context = context;
  header.handle = state_of(context).objects.add(std::move(owned));
  return item;
}

// Casts a public pointer as a vendor would, but checks that the object is the vendor's.
template <class T, class Public>
T& own(Public* object) {
  auto* owned = static_cast<Owned<T>*>(state_of(object->context).objects.find(object->handle));
  if (owned == nullptr || static_cast<void*>(&owned->item) != object) {
    die("a verb was given an object that this provider did not make");
  }
  return owned->item;
}

struct Pd : ibv_pd {
  int users;
  bool release();
};

// What a key opens: a memory region or a bound window.
struct Region {
  ibv_pd* pd;
  uint8_t* memory;
  uint64_t iova;
  uint64_t length;
  unsigned access;
  uint32_t key;
  bool is_window;
};

// The bytes that `range` names, or null if its key does not allow `access` to them.
uint8_t* translate(ibv_pd* pd, const ibv_sge& range, unsigned access);
bool bind_window(ibv_pd* pd, uint32_t old_key, uint32_t key, const ibv_mw_bind_info& target);
bool invalidate(ibv_pd* pd, uint32_t key);

struct Ah : ibv_ah {
  ibv_ah_attr path;
  bool release();
};

struct Channel : ibv_comp_channel {
  EventPipe events{8};
};

struct Completion {
  ibv_wc wc;
  Qp* qp;               // Null once the queue pair has been reset or destroyed.
  uint32_t send_slots;  // Those that polling this completion frees.
};

enum class Armed { no, solicited, any };
enum class Wakes { nobody, any, solicited };

struct Cq : ibv_cq_ex {
  Ring<Completion> entries;
  const EventPipe* events;
  pthread_mutex_t polling;  // Guards `current` from ibv_start_poll to ibv_end_poll.
  ibv_wc current;
  Armed armed;
  bool overflowed;
  int users;
  uint32_t completion_events;
  uint32_t async_events;

  void add(const Completion& completion, Wakes wakes);
  void forget(const Qp& qp);
  bool release();
};

struct Scatter {
  std::array<ibv_sge, max_sge> parts;
  uint32_t count;
};

struct Receive {
  uint64_t wr_id;
  Scatter buffers;
};

struct Srq : ibv_srq {
  Ring<Receive> receives;
  uint32_t capacity;
  std::vector<Qp*> members;

  bool release();
};

struct Send {
  ibv_send_wr wr;  // Its pointers to other requests and to SGEs are not used.
  Scatter buffers;
  uint64_t length;
  ibv_ah_attr datagram_path;
  uint32_t window_key;   // When a binding was posted.
  ibv_wc_status status;  // Once it has been executed.
  std::array<uint8_t, max_inline> inline_data;
  const uint8_t* copy;  // A straggler's payload, in place of the buffers.
};

struct Qp : ibv_qp_ex {
  uint32_t provider_flags;  // ibv_qp_to_qp_ex reads this, straight behind the public struct.
  void* provider_xrcd;

  Host* host;
  Host* peer_host;
  ibv_qp_attr attr;  // Its state is the true one; the public field is only libibverbs' record.
  bool signal_all;
  uint32_t async_events;
  Ring<Receive> receives;
  Ring<Send> sends;
  size_t executed;           // Sends at the front that only wait for their acknowledgement.
  uint32_t send_slots_used;  // A slot is free once a completion at or after it has been polled.
  uint32_t unsignalled;
  pthread_mutex_t building;  // Guards the batch from ibv_wr_start to its end.
  std::vector<Send> batch;
  int batch_error;

  bool runnable;
  bool held_back;  // The next transfer has had its delay.
  bool peer_waits_for_receive;
  bool awaits_first_message;  // On iWARP the accepting side may not send first.
  enum class Wait { nothing, delay, receive, peer } waits_for;
  std::optional<Timers::iterator> timer;
  std::optional<Timers::iterator> flush_timer;
  bool failed_by_reset;
  uint64_t iwarp_cm_id;

  bool release();
};

inline Cq& send_cq(Qp& qp) { return own<Cq>(qp.qp_base.send_cq); }
inline Cq& recv_cq(Qp& qp) { return own<Cq>(qp.qp_base.recv_cq); }

inline Ring<Receive>& receives_of(Qp& qp) {
  return qp.qp_base.srq != nullptr ? own<Srq>(qp.qp_base.srq).receives : qp.receives;
}

// events.cpp
void raise(ibv_context* context, const void* object, ibv_event_type type);
void raise(Qp& qp, ibv_event_type type);
void await_acknowledgements(pthread_mutex_t& mutex, pthread_cond_t& changed,
                            const uint32_t& acknowledged, uint32_t reported);

// posting.cpp
void add_builders(Qp& qp);

inline bool can_receive(const Qp& qp) {
  return qp.attr.qp_state == IBV_QPS_RTR || qp.attr.qp_state == IBV_QPS_RTS;
}

// links.cpp
void keep_in_flight(Qp& sender, Send& send, const Qp& receiver);

// transport.cpp
Qp* connected_peer(const Qp& qp);
void wake(Qp& qp);
void wake_peer(const Qp& qp);
void run_queue_pairs();
void flush(Qp& qp, Wakes wakes);
void fail(Qp& qp);

// responder.cpp. Both return the sender's status; RNR_RETRY_EXC_ERR means that nothing was done.
ibv_wc_status execute(Qp& sender, Send& send, Qp& receiver);
ibv_wc_status execute_locally(Qp& sender, Send& send);
std::vector<uint8_t> payload_of(Qp& sender, Send& send);

// cm_protocol.cpp
void break_iwarp_connection(Qp& qp);

// The provider's op table. Its layout is private, so `slots` is a context on which libibverbs has
// spread a table of numbers. Ops with no public field are found from their neighbour by name.
struct Ops {
  verbs_context slots;
  std::array<void*, 256> table;

  template <class Slot, class Function>
  void set(Slot slot, Function* function, int offset = 0) {
    table.at(reinterpret_cast<uintptr_t>(slot) - 1 + offset) = reinterpret_cast<void*>(function);
  }
};
void add_memory_ops(Ops& ops);
void add_cq_ops(Ops& ops);
void add_qp_ops(Ops& ops);
void add_posting_ops(Ops& ops);
void add_query_ops(Ops& ops);
void add_srq_ops(Ops& ops);

}  // namespace sim
