// Runs one seeded sequence of verbs on a device's own SRQ and on the emulated one, and compares
// everything that the program can see.
//
//   srq_differential FIRST_SEED SEEDS STEPS_EACH

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <exception>
#include <map>
#include <random>
#include <stdexcept>
#include <string>

#include "tests/verbs/process.h"
#include "tests/verbs/world.h"

namespace verbshim::test {
namespace {

using std::to_string;

constexpr uint32_t kLargestEntry = 3000;
constexpr uint32_t kLargestDatagram = 1024;
constexpr size_t kMostUnpolled = 60;

// Chooses each step, knowing just enough of the state to tell what a step must wait for.
class Comparison {
 public:
  explicit Comparison(uint64_t seed) : random_(seed), crossed_(seed % 2 == 0) {
    for (size_t srq = 0; srq < World::kSrqs; ++srq) create_srq(srq);
    for (size_t index = 0; index < World::kMembers; ++index) create_member(index);
  }

  void step() {
    struct Choice {
      unsigned weight;
      void (Comparison::*action)();
    };
    static constexpr Choice kChoices[] = {
        {36, &Comparison::send},         {20, &Comparison::post},
        {12, &Comparison::poll},         {5, &Comparison::arm},
        {6, &Comparison::modify_srq},    {4, &Comparison::query},
        {4, &Comparison::member_writes}, {2, &Comparison::misuse},
        {2, &Comparison::fail_member},   {5, &Comparison::reset_member},
        {2, &Comparison::replace},       {2, &Comparison::replace_region}};
    unsigned roll = below(100);
    for (const Choice& choice : kChoices) {
      if (roll < choice.weight) return (this->*choice.action)();
      roll -= choice.weight;
    }
  }

  void finish() {
    sleep_ms(kQuietMs);
    poll_all();
  }

  void print_history() const {
    for (const std::string& line : history_) std::fprintf(stderr, "  %s\n", line.c_str());
  }

  [[nodiscard]] const std::map<std::string, size_t>& tally() const { return tally_; }

 private:
  struct Member {
    MemberSpec spec;
    bool failed = false;
  };

  uint32_t below(size_t bound) { return static_cast<uint32_t>(random_() % bound); }
  bool one_in(size_t count) { return below(count) == 0; }

  // Runs `action` on both sides, then compares its result and the events that followed.
  template <class Action>
  std::string both(const std::string& name, const std::string& detail, const Action& action) {
    ++tally_[name];
    history_.push_back(name + " " + detail);
    if (history_.size() > 40) history_.pop_front();
    std::string expected = action(native_);
    history_.back() += " -> " + expected;
    compare(expected, action(emulated_));
    const auto events = native_.take_events(0);
    for (const std::string& event : events) {
      history_.back() += " [" + event + "]";
      ++tally_["event: " + event.substr(0, event.find(" of "))];
    }
    compare(join(events), join(emulated_.take_events(events.size())));
    return expected;
  }

  static void compare(const std::string& native, const std::string& emulated) {
    if (native == emulated) return;
    throw std::runtime_error("native:   " + native + "\nemulated: " + emulated);
  }

  void create_srq(size_t srq) {
    // Soft-RoCE rounds other depths up, as any device may.
    const uint32_t depth = (4U << below(4)) - 1;
    const uint32_t sges = 1 + below(4);
    both("create SRQ", to_string(srq),
         [&](World& world) { return world.create_srq(srq, depth, sges); });
    entries_[srq].clear();
    // Growth has tests of its own, so the first entry is the largest.
    post_entries(srq, {{{.length = kLargestEntry, .region = Region::lasting}}});
  }

  void create_member(size_t index) {
    constexpr ibv_qp_type kTypes[] = {IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD};
    const size_t srq = below(World::kSrqs);
    const MemberSpec spec{.type = kTypes[below(4)],
                          .srq = srq,
                          .cq = crossed_ ? below(World::kCqs) : srq,
                          .plain = one_in(8),
                          .extended = one_in(2)};
    members_[index] = {.spec = spec};
    both("create member",
         to_string(index) + " " + type_name(spec.type) + " on " +
             (spec.plain ? "none" : to_string(spec.srq)) + ", CQ " + to_string(spec.cq),
         [&](World& world) { return world.create_member(index, spec); });
  }

  EntrySpec random_entry() {
    EntrySpec entry(one_in(12) ? below(6) : 1 + below(2) * below(2));
    for (Piece& piece : entry) {
      piece.length = one_in(15) ? 0 : 1 + below(one_in(4) ? kLargestEntry / entry.size() : 300);
      piece.region = one_in(6) ? Region::passing : Region::lasting;
      if (one_in(60)) piece.region = one_in(2) ? Region::unknown : Region::read_only;
    }
    return entry;
  }

  void post_entries(size_t srq, const std::vector<EntrySpec>& list) {
    size_t accepted = 0;
    both("post", to_string(list.size()) + " to " + to_string(srq),
         [&](World& world) { return world.post(srq, list, accepted); });
    for (size_t i = 0; i < accepted; ++i) entries_[srq].push_back(list[i]);
    if (accepted != list.size()) ++tally_["post: refused"];
  }

  void post() {
    std::vector<EntrySpec> list(1 + below(4));
    for (EntrySpec& entry : list) entry = random_entry();
    post_entries(below(World::kSrqs), list);
  }

  static uint32_t capacity(const EntrySpec& entry) {
    uint32_t total = 0;
    for (const Piece& piece : entry) total += piece.length;
    return total;
  }

  // How many bytes fit before the first piece with a bad key.
  static uint32_t writable(const EntrySpec& entry) {
    uint32_t total = 0;
    for (const Piece& piece : entry) {
      const bool good = piece.region == Region::lasting || piece.region == Region::passing;
      if (!good && piece.length != 0) break;
      total += piece.length;
    }
    return total;
  }

  SendSpec random_message(ibv_qp_type type, const EntrySpec& entry) {
    const uint32_t header = header_size(type);
    const uint32_t room = capacity(entry) - std::min(header, capacity(entry));
    SendSpec message{.length = one_in(5) ? room : below(room + 1),
                     .opcode = one_in(4) ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND,
                     .solicited = one_in(3)};
    if (one_in(40)) message.length = room + 1 + below(50);
    if (type == IBV_QPT_UD) {
      message.length = std::min(message.length, kLargestDatagram);
    } else if (one_in(10)) {
      message.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
      return message;
    }
    if (header + message.length > capacity(entry)) {
      message.fate = Fate::too_long;
    } else if (header + message.length > writable(entry)) {
      message.fate = Fate::bad_key;
    }
    return message;
  }

  void send() {
    const size_t index = below(World::kMembers);
    Member& member = members_[index];
    if (member.failed) return reset(index);
    if (++unpolled_ > kMostUnpolled) poll_all();
    if (member.spec.plain) {
      const uint32_t length = below(200);
      both("send to a plain queue pair", to_string(index),
           [&](World& world) { return world.send_plain(index, length); });
      return;
    }
    auto& queue = entries_[member.spec.srq];
    if (queue.empty()) return send_to_empty(index);

    const SendSpec message = random_message(member.spec.type, queue.front());
    // A message that is both too long and badly keyed may be reported as either.
    if (message.fate == Fate::too_long && writable(queue.front()) != capacity(queue.front()))
      return;
    queue.pop_front();
    constexpr const char* kNames[] = {"send", "send too long", "send into a bad key"};
    both(kNames[static_cast<int>(message.fate)],
         to_string(message.length) + " bytes, opcode " + to_string(message.opcode) + ", to " +
             to_string(index),
         [&](World& world) { return world.send(index, message); });
    member.failed = is_fatal(message.fate, member.spec.type);
  }

  void send_to_empty(size_t index) {
    if (members_[index].spec.type == IBV_QPT_UD) return post();  // Its arrival leaves no trace.
    const uint32_t length = below(300);
    both("send to an empty queue", to_string(index),
         [&](World& world) { return world.send_to_empty(index, length); });
  }

  void poll_cq(size_t cq) {
    const size_t batch = 1 + below(20);
    both("poll", to_string(cq), [&](World& world) { return world.poll(cq, batch); });
  }

  void poll() { poll_cq(below(World::kCqs)); }

  void poll_all() {
    for (size_t cq = 0; cq < World::kCqs; ++cq) poll_cq(cq);
    unpolled_ = 0;
  }

  void arm() {
    const size_t cq = below(World::kCqs);
    const bool solicited_only = !crossed_ && one_in(2);
    both("arm", to_string(cq) + (solicited_only ? " solicited" : ""),
         [&](World& world) { return world.arm(cq, solicited_only); });
  }

  void modify_srq() {
    const size_t srq = below(World::kSrqs);
    const ibv_srq_attr attr{.max_wr = (1U << below(7)) - 1, .max_sge = 0, .srq_limit = below(20)};
    const int mask = static_cast<int>(below(4));
    both("modify SRQ",
         to_string(srq) + " mask " + to_string(mask) + " depth " + to_string(attr.max_wr) +
             " limit " + to_string(attr.srq_limit),
         [&](World& world) { return world.modify_srq(srq, attr, mask); });
  }

  void query() {
    const size_t index = below(World::kMembers);
    both("query", to_string(index), [&](World& world) { return world.query(index); });
  }

  void member_writes() {
    const size_t index = below(World::kMembers);
    if (members_[index].spec.type != IBV_QPT_RC) return query();
    if (++unpolled_ > kMostUnpolled) poll_all();
    // A failed member flushes the request.
    const bool fails = members_[index].failed || one_in(8);
    both(fails ? "member fails to write" : "member writes", to_string(index),
         [&](World& world) { return world.member_writes(index, fails); });
    members_[index].failed = fails;
  }

  void misuse() {
    const size_t index = below(World::kMembers);
    if (members_[index].spec.plain) return query();
    both("misuse", to_string(index), [&](World& world) { return world.misuse(index); });
  }

  void fail_member() {
    const size_t index = below(World::kMembers);
    members_[index].failed = true;
    both("fail member", to_string(index), [&](World& world) { return world.fail(index); });
  }

  void reset(size_t index) {
    members_[index].failed = false;
    both("reset member", to_string(index), [&](World& world) { return world.reset(index); });
  }

  void reset_member() { reset(below(World::kMembers)); }

  // One member, or now and then an SRQ with all of its members.
  void replace() {
    const size_t chosen = below(World::kMembers);
    const size_t srq = members_[chosen].spec.srq;
    const bool whole_queue = one_in(5);
    std::vector<size_t> gone;
    poll_all();
    for (size_t index = 0; index < World::kMembers; ++index) {
      if (whole_queue ? members_[index].spec.srq != srq : index != chosen) continue;
      both("destroy member", to_string(index), [&](World& world) { return world.destroy(index); });
      gone.push_back(index);
    }
    if (whole_queue) create_srq(srq);
    for (const size_t index : gone) create_member(index);
  }

  void replace_region() {
    for (auto& queue : entries_) {
      for (EntrySpec& entry : queue) {
        for (Piece& piece : entry) {
          if (piece.region == Region::passing) piece.region = Region::unknown;
        }
      }
    }
    both("register again", "", [](World& world) { return world.register_again(); });
  }

  std::mt19937_64 random_;
  // Whether an SRQ feeds several CQs, which makes solicited-only arming a documented difference.
  const bool crossed_;
  World native_{Side::native};
  World emulated_{Side::emulated};
  std::array<Member, World::kMembers> members_{};
  std::array<std::deque<EntrySpec>, World::kSrqs> entries_;
  size_t unpolled_ = 0;
  std::deque<std::string> history_;
  std::map<std::string, size_t> tally_;
};

// Without this a missing plugin would compare the device with itself.
void check_sides() {
  const ScopedEnv level("VERBSHIM_LOG", "info");
  for (const Side side : {Side::native, Side::emulated}) {
    const CapturedLog log;
    World(side).create_srq(0, 1, 1);
    if (log.mentions("emulating an SRQ") != (side == Side::emulated)) {
      throw std::runtime_error("this needs the plugin and a device with an SRQ of its own");
    }
  }
}

bool compare_seed(uint64_t seed, uint64_t steps, std::map<std::string, size_t>& tally) {
  Comparison comparison(seed);
  uint64_t step = 0;
  try {
    for (; step < steps; ++step) comparison.step();
    comparison.finish();
  } catch (const std::exception& error) {
    comparison.print_history();
    std::fprintf(stderr, "seed %lu, step %lu:\n%s\n", seed, step, error.what());
    return false;
  }
  for (const auto& [name, count] : comparison.tally()) tally[name] += count;
  return true;
}

int run(uint64_t first_seed, uint64_t seeds, uint64_t steps) {
  check_sides();
  std::map<std::string, size_t> tally;
  for (uint64_t seed = first_seed; seed < first_seed + seeds; ++seed) {
    if (!compare_seed(seed, steps, tally)) return EXIT_FAILURE;
  }
  for (const auto& [name, count] : tally) std::printf("%7zu %s\n", count, name.c_str());
  std::printf("%lu steps, no difference\n", seeds * steps);
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace verbshim::test

int main(int argc, char** argv) try {
  if (argc != 4) throw std::invalid_argument("usage: srq_differential FIRST_SEED SEEDS STEPS_EACH");
  return verbshim::test::run(std::stoull(argv[1]), std::stoull(argv[2]), std::stoull(argv[3]));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return EXIT_FAILURE;
}
