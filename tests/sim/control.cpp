#include <cstdio>

#include "tests/sim/objects.h"

namespace sim {
namespace {

constexpr uint32_t first_qp_number = 17;

Host& host(int device) { return *network().hosts.at(device); }

void close_cm_contexts() {
  std::vector<ibv_context*> contexts;
  {
    const Lock lock;
    for (Host* each : network().hosts) {
      if (each->cm_context != nullptr) contexts.push_back(std::exchange(each->cm_context, nullptr));
    }
  }
  for (ibv_context* context : contexts) ibv_close_device(context);
}

}  // namespace

void reset(int devices, const Personality& personality) {
  if (devices < 1 || devices > max_devices) die("the number of devices is out of range");
  close_cm_contexts();
  const Lock lock;
  Network& net = network();
  while (std::ssize(net.hosts) < devices) {
    auto* added = new Host();
    added->index = static_cast<int>(net.hosts.size());
    std::snprintf(added->name, sizeof added->name, "sim%d", added->index);
    net.hosts.push_back(added);
  }
  net = {.hosts = std::move(net.hosts),
         .resets = net.resets + 1,
         .offered = devices,
         .personality = personality,
         .faults = {},
         .locked = net.locked,
         .totals = {},
         .runnable = {},
         .multicast = {},
         .link_changes = {},
         .stragglers = {}};
  for (Host* each : net.hosts) {
    each->node_type = is_iwarp() ? IBV_NODE_RNIC : IBV_NODE_CA;
    each->transport_type = is_iwarp() ? IBV_TRANSPORT_IWARP : IBV_TRANSPORT_IB;
    each->machine = each;
    each->network_number = 0;
    each->link_up = true;
    each->is_removed = false;
    each->holds_connects = false;
    each->next_qp_number = first_qp_number;
    each->rc_qp_limit = INT64_MAX;
    each->usage.abandoned = 0;
  }
}

void set_next_qp_number(int device, uint32_t number) {
  const Lock lock;
  host(device).next_qp_number = number;
}

void set_faults(const Faults& faults) {
  const Lock lock;
  network().faults = faults;
  network().random_state = faults.seed;
}

int kill_connections(int count) {
  const Lock lock;
  std::vector<Qp*> victims;
  for (Host* each : network().hosts) {
    for (const auto& [number, qp] : each->qps) {
      if (qp->qp_base.qp_type == IBV_QPT_RC && qp->attr.qp_state == IBV_QPS_RTS &&
          qp->peer_host != each) {
        victims.push_back(qp);
      }
    }
  }
  int killed = 0;
  for (; killed < count && !victims.empty(); ++killed) {
    std::swap(victims[random_below(victims.size())], victims.back());
    raise(*victims.back(), IBV_EVENT_QP_FATAL);
    // It may have been half-way through a message.
    if (Ring<Receive>& shared = receives_of(*victims.back());
        victims.back()->qp_base.srq != nullptr && !shared.empty()) {
      shared.pop();
    }
    fail(*victims.back());
    victims.pop_back();
  }
  return killed;
}

void fail_call(uint64_t nth) {
  const Lock lock;
  network().calls_until_failure = nth;
  if (nth != 0) network().failed_call = nullptr;
}

void fail_release(uint64_t nth) {
  const Lock lock;
  network().releases_until_failure = nth;
  if (nth != 0) network().failed_call = nullptr;
}

void hold_connects(int device, bool on) {
  const Lock lock;
  host(device).holds_connects = on;
}

const char* failed_call() {
  const Lock lock;
  return network().failed_call;
}

void set_locked_memory_limit(uint64_t bytes) {
  const Lock lock;
  network().locked_limit = bytes;
}

void set_rc_qp_limit(int device, int64_t count) {
  const Lock lock;
  host(device).rc_qp_limit = count;
}

Usage usage(int device) {
  const Lock lock;
  return host(device).usage;
}

Usage usage() {
  const Lock lock;
  Usage sum;
  for (const Host* each : network().hosts) {
    for (auto field :
         {&Usage::pds, &Usage::mrs, &Usage::ahs, &Usage::channels, &Usage::cqs, &Usage::qps,
          &Usage::rc_qps, &Usage::srqs, &Usage::cm_ids, &Usage::pinned_bytes, &Usage::abandoned}) {
      sum.*field += each->usage.*field;
    }
  }
  return sum;
}

Totals totals() {
  const Lock lock;
  return network().totals;
}

}  // namespace sim
