// Links that fail and come back, what was in flight on them, and adapters that are removed.

#include "tests/sim/cm.h"

namespace sim {
namespace {

Host& device_at(int index) { return *network().hosts.at(index); }

// A sender that lives on sends the request again itself.
bool arrive(const Straggler& late) {
  const auto sender = late.from->qps.find(late.sender);
  if (sender != late.from->qps.end() && sender->second->attr.qp_state == IBV_QPS_RTS) return false;
  const auto found = late.to->qps.find(late.receiver);
  if (found == late.to->qps.end() || late.to->is_removed) return true;
  Qp& receiver = *found->second;
  if (!can_receive(receiver) || receiver.attr.rq_psn != late.psn) return true;
  Qp ghost{};
  ghost.qp_base.qp_type = IBV_QPT_RC;
  Send send = *late.send;
  send.copy = late.payload.data();
  execute(ghost, send, receiver);
  ++receiver.attr.rq_psn;
  return true;
}

void switch_link(Host& host, bool up) {
  host.link_up = up;
  if (!up) return;
  std::erase_if(network().stragglers, [](const Straggler& late) {
    return reachable(*late.from, *late.to) && arrive(late);
  });
  for (const auto& [number, qp] : host.qps) {
    wake(*qp);
    wake_peer(*qp);
  }
}

}  // namespace

void count_step() {
  Network& net = network();
  const auto [first, last] = net.link_changes.equal_range(++net.totals.steps);
  for (auto change = first; change != last; ++change)
    switch_link(device_at(change->second.first), change->second.second);
}

void keep_in_flight(Qp& sender, Send& send, const Qp& receiver) {
  const ibv_wr_opcode opcode = send.wr.opcode;
  if (!network().faults.keeps_packets ||
      (opcode != IBV_WR_SEND && opcode != IBV_WR_SEND_WITH_IMM && opcode != IBV_WR_RDMA_WRITE)) {
    return;
  }
  network().stragglers.push_back({sender.host, receiver.host, sender.qp_base.qp_num,
                                  receiver.qp_base.qp_num, sender.attr.sq_psn,
                                  std::make_shared<Send>(send), payload_of(sender, send)});
}

void set_link(int device, bool up) {
  const Lock lock;
  switch_link(device_at(device), up);
}

void set_link_at(uint64_t step, int device, bool up) {
  const Lock lock;
  network().link_changes.emplace(step, std::pair(device, up));
}

void add_to_machine(int device, int first_device, int network_number) {
  const Lock lock;
  device_at(device).machine = &device_at(first_device);
  device_at(device).network_number = network_number;
}

void remove_device(int device) {
  const Lock lock;
  Host& host = device_at(device);
  host.is_removed = true;
  host.link_up = false;
  for (const auto& [number, qp] : host.qps) {
    cancel(qp->timer);
    cancel(qp->flush_timer);
  }
  for (Channel* channel : host.channels) channel->events.hang_up();
  for (const auto& [serial, id] : cm().ids) {
    if (id->host != &host || id->verbs == nullptr) continue;
    id->state = CmId::State::closed;
    queue_event(*id, RDMA_CM_EVENT_DEVICE_REMOVAL);
  }
}

}  // namespace sim
