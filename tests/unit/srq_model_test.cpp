// Seeded random programs, checked against a model of a hardware SRQ.

#include <algorithm>
#include <list>
#include <random>

#include "tests/unit/fixture.h"

namespace verbshim::test {
namespace {

constexpr uint32_t kDepth = 31;
constexpr uint32_t kSges = 4;
constexpr uint32_t kPart = 256;
constexpr uint32_t kLongest = 600;
constexpr uint8_t kUntouched = 0xee;

class Model {
 public:
  Model(uint32_t seed, bool waits_for_receives)
      : random_(seed), waits_for_receives_(waits_for_receives) {}

  void step() {
    const uint32_t choice = below(100);
    if (choice < 35) {
      for (uint32_t count = 1 + below(6); count != 0; --count) post();
    } else if (choice < 70) {
      send_burst();
    } else if (choice < 88) {
      settle();
    } else if (choice < 92) {
      if (peers_.size() < 6) peers_.push_back({{rig_.make_sender(), rig_.make_member()}, {}});
    } else if (choice < 96) {
      remove_peer();
    } else {
      check_limit();
    }
  }

  // Every message that has a buffer arrives, and nothing else does.
  void settle() {
    for (Deadline deadline; !entries_.empty() && unreceived() != 0;) {
      std::array<ibv_wc, 8> done{};
      const int count = ibv_poll_cq(rig_.to.cq.get(), 1 + static_cast<int>(below(8)), done.data());
      for (const ibv_wc& wc : std::span(done).first(count)) check_arrival(wc);
      if (count == 0) deadline.pause("a message that has a buffer");
    }
    EXPECT_FALSE(try_completion(rig_.to.cq.get()));
    while (try_completion(rig_.from.cq.get())) {
    }
  }

  [[nodiscard]] uint64_t arrivals() const { return arrivals_; }

 private:
  struct Entry {
    uint64_t wr_id;
    uint64_t slot;
    std::vector<ibv_sge> parts;
  };
  struct Message {
    uint64_t number;
    uint32_t length;
  };
  struct Peer {
    Connection connection;
    std::deque<Message> messages;
  };

  uint32_t below(size_t bound) { return random_() % bound; }
  auto any_peer() { return std::next(peers_.begin(), below(peers_.size())); }

  [[nodiscard]] size_t unreceived() const {
    size_t count = 0;
    for (const Peer& peer : peers_) count += peer.messages.size();
    return count;
  }

  void post() {
    Entry entry{random_(), rig_.posted, {}};
    for (uint32_t part = 0; part < kSges; ++part) {
      const uint32_t length = kLongest / kSges + below(kPart - kLongest / kSges);
      entry.parts.push_back(rig_.to.buffer.sge(offset(entry, part), length));
    }
    if (entries_.size() == capacity_) settle();
    if (entries_.size() == capacity_) {
      EXPECT_EQ(try_post_recv(rig_.srq.get(), 0, entry.parts), ENOMEM);
      return;
    }
    std::ranges::fill(rig_.to.bytes(entry.slot, kSges * kPart), kUntouched);
    check(try_post_recv(rig_.srq.get(), entry.wr_id, entry.parts), "ibv_post_srq_recv");
    entries_.push_back(entry);
    ++rig_.posted;
  }

  // The parts lie in their slot back to front.
  [[nodiscard]] size_t offset(const Entry& entry, size_t part) const {
    return entry.slot % rig_.to.slots * rig_.to.slot_size + (kSges - 1 - part) * kPart;
  }

  void send_burst() {
    if (peers_.empty()) return;
    Peer& peer = *any_peer();
    const size_t room = waits_for_receives_ ? kDepth : entries_.size();
    for (uint32_t count = 1 + below(10); count != 0 && unreceived() < room; --count) {
      const Message message{rig_.sent++, below(8) == 0 ? 0 : below(kLongest + 1)};
      std::array<uint8_t, kLongest> payload{};
      fill_payload(payload, message.number);
      // A message may wait for long, so it takes a slot that none of the waiting ones has.
      while (slot_is_busy(message.number + skipped_)) ++skipped_;
      const uint64_t slot = (message.number + skipped_) % rig_.from.slots;
      owners_[slot] = message.number;
      std::ranges::copy(payload, rig_.from.bytes(slot, kLongest).begin());
      post_send(peer.connection.sender.get(), {.sge = rig_.from.slot(slot, message.length),
                                               .opcode = IBV_WR_SEND_WITH_IMM,
                                               .immediate = static_cast<uint32_t>(message.number)});
      peer.messages.push_back(message);
    }
  }

  [[nodiscard]] bool slot_is_busy(uint64_t slot) const {
    return std::ranges::any_of(peers_, [&](const Peer& peer) {
      return std::ranges::count(peer.messages, owners_[slot % rig_.from.slots], &Message::number);
    });
  }

  void check_arrival(const ibv_wc& wc) {
    const auto peer = std::ranges::find(
        peers_, wc.qp_num, [](const Peer& each) { return each.connection.member->qp_num; });
    ASSERT_EQ(wc.status, IBV_WC_SUCCESS);
    ASSERT_TRUE(peer != peers_.end() && !peer->messages.empty() && !entries_.empty());
    const Message message = peer->messages.front();
    const Entry entry = entries_.front();
    peer->messages.pop_front();
    entries_.pop_front();
    ++arrivals_;
    EXPECT_EQ(wc.wr_id, entry.wr_id);
    EXPECT_EQ(wc.imm_data, message.number);
    EXPECT_EQ(wc.byte_len, message.length);
    uint32_t done = 0;
    for (size_t part = 0; part < kSges; ++part) {
      const uint32_t length = std::min(entry.parts[part].length, message.length - done);
      const auto bytes = rig_.to.buffer.bytes(offset(entry, part), kPart);
      EXPECT_TRUE(is_payload(bytes.first(length), message.number, done));
      EXPECT_EQ(std::ranges::count(bytes.subspan(length), kUntouched), kPart - length);
      done += length;
    }
  }

  // What still waits for a buffer is lost with its member; the SRQ's entries are not.
  void remove_peer() {
    if (peers_.empty()) return;
    settle();
    const auto peer = any_peer();
    if (below(2) == 0) {
      set_state(peer->connection.member.get(), IBV_QPS_ERR);
      EXPECT_EQ(next_async_event(rig_.to.device.context()).event_type,
                IBV_EVENT_QP_LAST_WQE_REACHED);
    }
    peer->connection.member.reset();
    peers_.erase(peer);
  }

  void check_limit() {
    settle();
    if (peers_.empty() || entries_.empty()) return;
    ibv_srq_attr attr{0, 0, 1 + below(entries_.size())};
    check(ibv_modify_srq(rig_.srq.get(), &attr, IBV_SRQ_LIMIT), "ibv_modify_srq");
    while (entries_.size() >= attr.srq_limit) {
      EXPECT_FALSE(try_async_event(rig_.to.device.context()));
      send_burst();
      settle();
    }
    EXPECT_EQ(next_async_event(rig_.to.device.context()).event_type, IBV_EVENT_SRQ_LIMIT_REACHED);
  }

  static uint32_t resized(ibv_srq* srq) {
    ibv_srq_attr attr{kDepth, 0, 0};
    check(ibv_modify_srq(srq, &attr, IBV_SRQ_MAX_WR), "ibv_modify_srq");
    check(ibv_query_srq(srq, &attr), "ibv_query_srq");
    return attr.max_wr;
  }

  std::mt19937_64 random_;
  bool waits_for_receives_;
  SrqRig rig_{256, kSges* kPart, kSges};
  uint32_t capacity_ = resized(rig_.srq.get());
  std::deque<Entry> entries_;
  std::list<Peer> peers_;
  std::vector<uint64_t> owners_ = std::vector(rig_.from.slots, UINT64_MAX);
  uint64_t skipped_ = 0;
  uint64_t arrivals_ = 0;
};

using SrqModel = PersonalityTest;
FOR_EACH_PERSONALITY(SrqModel);

TEST_P(SrqModel, RandomProgramsSeeAHardwareSrq) {
  for (int seed = 1; seed <= scaled(10) && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    sim::set_faults({.seed = static_cast<uint32_t>(seed), .loss = seed % 4 == 0 ? 0.05 : 0});
    Model model(seed, GetParam().link != sim::Link::iwarp);
    for (int step = 0; step < 1000 && !HasFailure(); ++step) model.step();
    model.settle();
    EXPECT_GT(model.arrivals(), 100);
  }
}

}  // namespace
}  // namespace verbshim::test
