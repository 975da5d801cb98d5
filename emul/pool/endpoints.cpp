// Senders and receivers joining the pool, changing, and leaving it.
#include "emul/log.h"
#include "emul/pool/pool.h"

namespace verbshim {

void Pool::add(Sender& sender) { senders_.push_back(sender); }

bool Pool::add(Receiver& receiver) {
  const uint64_t key = receiver_key(receiver.service, receiver.number);
  if (receivers_.contains(key)) return false;
  for (uint8_t choice = 0; choice < port_choices(receiver.service); ++choice) {
    const uint16_t port = port_for(host_.options.pool_ports, receiver.number, choice);
    if (!listeners_->take(port)) continue;
    try {
      receivers_.emplace(key, &receiver);
    } catch (const std::exception&) {
      listeners_->release(port);
      throw;
    }
    receiver.port = port;
    return true;
  }
  return false;
}

// The number selects a single port, and the port has a single owner on the host.
void Pool::add_with_free_number(Receiver& receiver, uint32_t first, uint32_t last) {
  constexpr int kTriesOnOwnPort = 16;
  const PortRange& ports = host_.options.pool_ports;
  const uint32_t count = port_count(ports);
  const uint32_t offset = random_() % count;
  for (uint32_t tried = 0; tried < kTriesOnOwnPort + count; ++tried) {
    const uint32_t remainder = tried < kTriesOnOwnPort && listeners_->any() != 0
                                   ? listeners_->any() - ports.first
                                   : (offset + tried) % count;
    const uint32_t multiple = first / count + 1 + random_() % ((last - first) / count - 2);
    receiver.number = multiple * count + remainder;
    if (add(receiver)) return;
  }
  fail_for_lack_of_ports();
}

void Pool::fail_for_lack_of_ports() const {
  log(LogLevel::error, "%s: other processes hold the ports that are needed; widen pool_ports",
      host_.device.name());
  fail(EADDRINUSE);
}

void Pool::remove(Receiver& receiver) {
  if (receiver.port == 0) return;
  receivers_.erase(receiver_key(receiver.service, receiver.number));
  reset(receiver);
  listeners_->release(std::exchange(receiver.port, 0));
}

void Pool::reset(Receiver& receiver) {
  take_apart_if([&](const Connection& connection) { return connection.target == &receiver; });
  for (const auto& connection : connections_) {
    if (!connection) continue;
    for (const auto& binding : connection->bindings) {
      if (!binding || binding->receiver != &receiver) continue;
      unbind(*binding);
      // A sender that has been stopped hears no second verdict, but comes back when resumed.
      if (binding->stop == wire::Verdict::ok) binding->stop = wire::absent(receiver.service);
      binding->resume = binding->stop == wire::Verdict::no_receive;
      refuse(*binding, binding->stop);
    }
  }
  inflow_count_ -= receiver.inflows.size();
  receiver.inflows.clear();
  transmit();
}

void Pool::review_admissions() {
  take_apart_if(&Connection::is_outdated);
  // Those that wait for a receive come back and hear how things stand.
  for (Binding& binding : starved_) {
    binding.resume = true;
    refuse(binding, binding.stop);
    List<Binding, Starved>::remove(binding);
  }
  transmit();
}

void Pool::flush(Sender& sender) {
  for (auto& [key, peer] : sender.peers) {
    if (peer.flow && peer.flow->has_work()) fail_flow(*peer.flow, IBV_WC_WR_FLUSH_ERR);
  }
  for (PlainSend& send : plain_sends_) {
    if (send.sender == &sender) send.flow = nullptr;
  }
  sender.queue.flush();
  unsettled_.push_back(sender);
}

void Pool::reset(Sender& sender) {
  flush(sender);
  sender.queue.clear();
  for (auto& [key, peer] : sender.peers) {
    if (peer.flow && peer.flow->connection != nullptr) unbind(*peer.flow);
  }
  take_apart_if([&](const Connection& connection) { return connection.owner == &sender; });
  List<Sender, Unsettled>::remove(sender);
  sender.last_flow = nullptr;
  sender.peers.clear();
}

void Pool::remove(Sender& sender) {
  reset(sender);
  List<Sender, Registered>::remove(sender);
}

}  // namespace verbshim
