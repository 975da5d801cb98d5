#pragma once

// Two hosts with one adapter each, inside this process, and the thread that keeps their time.

#include <netinet/in.h>

#include <array>
#include <condition_variable>
#include <mutex>
#include <string>
#include <unordered_map>

#include "tests/models/adapter.h"

namespace model {

constexpr uint32_t kMtuBytes = 4096;
constexpr uint8_t kMaxReads = 16;

struct Region {
  uint32_t pd;
  uint64_t start;
  uint64_t iova;
  uint64_t length;
  unsigned access;
};

struct Host {
  uint32_t index = 0;
  uint32_t next_number = 16;  // For objects of every kind.
  std::unordered_map<uint32_t, Qp*> qps;
  std::unordered_map<uint32_t, Cq*> cqs;
  std::unordered_map<uint32_t, Region> regions;      // By key.
  std::unordered_map<uint32_t, Host*> destinations;  // By address handle; null for a stranger.

  [[nodiscard]] std::string name() const { return "model" + std::to_string(index); }
  [[nodiscard]] uint64_t guid() const { return 0x0200'0000'0000'0001U + index; }
  // 192.0.2.1 and 192.0.2.2. They are in no interface, and no packet leaves the process.
  [[nodiscard]] in_addr address() const { return {htonl(0xc0000201 + index)}; }
  [[nodiscard]] ibv_gid gid() const;
  [[nodiscard]] Qp* find_qp(uint32_t number) const;
  [[nodiscard]] Cq* find_cq(uint32_t number) const;
};

struct Fabric {
  std::mutex mutex;  // Guards the whole model.
  std::unique_ptr<Adapter> adapter;
  std::array<Host, 2> hosts;
  Timers timers;
  std::condition_variable timers_changed;
};

// $MODEL_ADAPTER chooses the adapter.
Fabric& fabric();
inline const Profile& profile() { return fabric().adapter->profile; }
Host* find_host(const ibv_gid& gid);
Host* find_host(in_addr address);

// Runs `action` under the lock after `delay`, unless it is cancelled. Empties `timer` first.
void start_timer(std::optional<Timers::iterator>& timer, Clock::duration delay,
                 std::function<void()> action);
void cancel_timer(std::optional<Timers::iterator>& timer);

}  // namespace model
