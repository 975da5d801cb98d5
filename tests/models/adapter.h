#pragma once

// What a model of one adapter supplies: its limits, its part of the kernel's commands, and the
// layout of its rings and doorbells. Everything here runs under the fabric's lock.

#include <infiniband/verbs.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "tests/sim/event_pipe.h"

namespace model {

using Clock = std::chrono::steady_clock;
using Timers = std::multimap<Clock::time_point, std::function<void()>>;
using sim::die;

struct Host;

// What a modify to RESET does to a queue pair that has left that state.
enum class Reset { clears, fails_for_good, ignored_once_connected };

struct Profile {
  uint32_t driver_id;
  uint64_t abi_version;
  uint32_t vendor_id;
  uint32_t part_id;
  bool is_iwarp = false;
  bool has_ud = false;
  uint32_t max_qp_wr;
  uint32_t max_sge;
  uint32_t max_sge_rd;
  uint32_t max_cqe;
  uint32_t capability_flags = 0;
  unsigned region_access = ~0U;  // The flags that ibv_reg_mr() may have.
  Reset reset = Reset::clears;
  bool enforces_access_flags = true;
  bool raises_an_event_for_every_failure = false;
  std::optional<std::chrono::microseconds> fixed_rnr_delay = std::nullopt;
};

// The vendor's own bytes behind a command and its response.
struct DriverData {
  std::span<const uint8_t> in;
  std::span<uint8_t> out;

  template <class Request>
  [[nodiscard]] Request request() const {
    Request value{};
    std::copy_n(in.begin(), std::min(in.size(), sizeof value), reinterpret_cast<uint8_t*>(&value));
    return value;
  }
  template <class Response>
  void respond(const Response& value) const {
    std::copy_n(reinterpret_cast<const uint8_t*>(&value), std::min(out.size(), sizeof value),
                out.begin());
  }
};

struct SendWqe {
  ibv_wr_opcode opcode = IBV_WR_SEND;
  bool signalled = false;
  bool solicited = false;
  std::vector<ibv_sge> sges;
  std::vector<uint8_t> inline_data;
  __be32 immediate = 0;
  uint64_t remote_address = 0;
  uint32_t rkey = 0;
  uint32_t ah = 0;
  uint32_t remote_qp = 0;
  uint32_t qkey = 0;
  uint32_t position = 0;  // These two are the adapter's, for the completion.
  uint32_t detail = 0;
};

struct RecvWqe {
  std::vector<ibv_sge> sges;
  uint32_t position = 0;
};

struct Arrival {
  ibv_wr_opcode opcode = IBV_WR_SEND;
  uint32_t length = 0;
  __be32 immediate = 0;
  uint32_t source_qp = 0;
  bool solicited = false;

  [[nodiscard]] bool has_immediate() const { return opcode != IBV_WR_SEND; }
};

// What a context's handle names.
struct Object {
  Object() = default;
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;
  virtual ~Object() = default;

  int users = 0;
  std::vector<Object*> used;
  std::function<void()> unlist;  // Takes it out of its host's tables.

  void use(Object& other) {
    ++other.users;
    used.push_back(&other);
  }
};

// An object that has asynchronous events.
struct EventSource : Object {
  uint64_t user_handle = 0;
  std::shared_ptr<sim::EventPipe> async_events;
  uint32_t async_event_count = 0;

  void raise(ibv_event_type type);
};

struct Cq : EventSource {
  enum class Armed { no, solicited, any };

  uint32_t number = 0;
  uint32_t entries = 0;
  std::shared_ptr<sim::EventPipe> channel;
  uint32_t completion_event_count = 0;
  Armed armed = Armed::no;

  void arm(bool solicited_only) {
    armed = std::max(armed, solicited_only ? Armed::solicited : Armed::any);
  }
  // Follows each CQE. A failed one counts as solicited.
  void signal(bool solicited);

  // These return an errno.
  virtual int create(const DriverData& data) = 0;
  virtual int resize(uint32_t /*new_entries*/, const DriverData& /*data*/) { return EOPNOTSUPP; }
};

struct Qp : EventSource {
  Host* host = nullptr;
  uint32_t number = 0;
  uint32_t pd = 0;
  ibv_qp_type type = IBV_QPT_RC;
  ibv_qp_cap cap{};
  Cq* send_cq = nullptr;
  Cq* recv_cq = nullptr;
  ibv_qp_state state = IBV_QPS_RESET;
  ibv_qp_attr attr{};  // As the program set it.
  Host* peer_host = nullptr;
  std::optional<SendWqe> current;  // It waits for its peer.
  unsigned rnr_naks = 0;
  std::optional<Clock::time_point> unanswered_since;
  std::optional<Timers::iterator> timer;
  std::function<void()> on_failure;

  // Returns an errno.
  virtual int create(const DriverData& data) = 0;
  // Each takes the next WQE from its ring.
  virtual std::optional<SendWqe> fetch_send() = 0;
  virtual std::optional<RecvWqe> fetch_receive() = 0;
  // These come for every WQE, signalled or not, in order.
  virtual void complete_send(const SendWqe& wqe, ibv_wc_status status) = 0;
  virtual void complete_receive(const RecvWqe& wqe, const Arrival& arrival,
                                ibv_wc_status status) = 0;
  // The rings are empty again.
  virtual void reset() {}
  // For a modify to ERR of a queue pair that has failed. Returns whether to flush it again.
  virtual bool asks_for_another_flush(const DriverData& /*data*/) { return false; }
  // Makes a query's answer what the driver reports.
  virtual void adjust(ibv_qp_attr& /*answer*/) const {}
};

class Adapter {
 public:
  explicit Adapter(const Profile& description) : profile(description) {}
  virtual ~Adapter() = default;
  Adapter(const Adapter&) = delete;
  Adapter& operator=(const Adapter&) = delete;

  const Profile profile;

  virtual void open_context(const DriverData& /*data*/) const {}
  [[nodiscard]] virtual std::unique_ptr<Cq> make_cq() const = 0;
  [[nodiscard]] virtual std::unique_ptr<Qp> make_qp() const = 0;
  // The provider has stored `value` at `offset` of the device's file.
  virtual void ring_doorbell(Host& host, uint64_t offset, uint64_t value) const = 0;
};

std::unique_ptr<Adapter> make_irdma(bool is_iwarp);
std::unique_ptr<Adapter> make_erdma();
std::unique_ptr<Adapter> make_mana();
std::unique_ptr<Adapter> make_ionic();

// Helpers for rings, which the provider reads and writes from other threads.

constexpr uint64_t bits(uint64_t word, unsigned high, unsigned low) {
  return word >> low & (~uint64_t{0} >> (63 - high + low));
}

template <class T>
T load(uint64_t address) {
  T value{};
  std::memcpy(&value, reinterpret_cast<const void*>(address), sizeof value);
  return value;
}

template <class T>
void store(uint64_t address, const T& value) {
  std::memcpy(reinterpret_cast<void*>(address), &value, sizeof value);
}

// For the word that says whether an entry is valid.
template <class T>
T load_first(uint64_t address) {
  return __atomic_load_n(reinterpret_cast<const T*>(address), __ATOMIC_ACQUIRE);
}

template <class T>
void store_last(uint64_t address, T value) {
  __atomic_store_n(reinterpret_cast<T*>(address), value, __ATOMIC_RELEASE);
}

}  // namespace model
