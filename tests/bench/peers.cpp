#include "tests/bench/peers.h"

#include <utility>

namespace verbshim::bench {
namespace {

constexpr uint32_t kWindowOfAPeer = 8;
constexpr uint32_t kReceivesOfAPeer = 16;
// Links send their acks from later polls.
constexpr unsigned kPollsAfterWork = 12;
// Libraries with no thread of their own also need a poll now and then for their timers.
constexpr uint64_t kPollsPerIdlePeer = 64;

}  // namespace

Peers::Peers(std::string kind, const LinkShape& shape, uint32_t length)
    : Link(shape), kind_(std::move(kind)), length_(length) {}

Card Peers::offer() {
  Link& link = *(peers_.emplace_back().link = make_link(
                     kind_, {shape_.site, shape_.capacity, kWindowOfAPeer, kReceivesOfAPeer}));
  link.expect(length_, true);
  return link.offer();
}

void Peers::accept(unsigned connection, const Card& peer) {
  peers_[connection].link->accept(0, peer);
}

void Peers::keep_busy(Peer& peer) {
  if (std::exchange(peer.polls_left, kPollsAfterWork) == 0) busy_.push_back(&peer);
}

void Peers::await(unsigned connection) {
  ++peers_[connection].awaited;
  keep_busy(peers_[connection]);
}

bool Peers::post(unsigned connection, uint32_t /*length*/) {
  keep_busy(peers_[connection]);
  return peers_[connection].link->send(0);
}

void Peers::poll() {
  if (++polls_ % kPollsPerIdlePeer == 0) keep_busy(peers_[next_idle_++ % peers_.size()]);
  std::erase_if(busy_, [this](Peer* peer) {
    Link& link = *peer->link;
    uint64_t received = link.received();
    uint64_t completed = link.completed();
    link.poll();
    for (; received != link.received(); ++received) note_checked_arrival();
    for (; completed != link.completed(); ++completed) note_sent();
    return !link.is_sending() && link.received() >= peer->awaited && --peer->polls_left == 0;
  });
}

}  // namespace verbshim::bench
