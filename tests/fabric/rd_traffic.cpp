// Processes send one another numbered streams of reliable datagrams and check every byte, the
// order, and that nothing comes twice. Even ranks use $TEST_DEVICE and odd ones $TEST_PEER_DEVICE.

#include <getopt.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <deque>
#include <stdexcept>

#include "tests/fabric/processes.h"
#include "tests/fabric/rd_endpoint.h"

namespace verbshim::test {
namespace {

constexpr unsigned kMaxRanks = 64;
constexpr unsigned kNobody = kMaxRanks;
constexpr size_t kSmall = 600;
constexpr uint32_t kDepth = 64;
constexpr int kStallMs = 6 * kPatienceMs;

constexpr const char* kUsage = R"(usage: rd_traffic [OPTION]...
  --ranks N      how many processes (2; at most 64)
  --messages N   from each to each (100)
  --longest N    one message in 16 has up to N bytes, the rest up to 600
  --length N     in place of that, every message has N bytes
  --first RANK   the others send nothing until they have heard from this one
  --victim RANK  kill this one when every stream has begun
  --hold         send until standard input has anything but a newline, and only then count
                 --messages; each newline prints the progress so far
)";

struct Plan {
  unsigned ranks = 2;
  unsigned messages = 100;
  unsigned longest = kSmall;
  unsigned length = 0;
  unsigned first = kNobody;
  unsigned victim = kNobody;
  bool hold = false;
};

struct Board {
  std::array<Address, kMaxRanks> addresses;
  // How many messages each sends to each, or 0 while that is open.
  std::array<std::array<std::atomic<uint64_t>, kMaxRanks>, kMaxRanks> totals;
  Milestone listening;
  Milestone flowing;
  Milestone released;  // The streams may end.
  Milestone finished;
  std::atomic<uint64_t> received;
  std::atomic<uint64_t> failed;
  std::array<std::atomic<double>, kMaxRanks> longest_gaps;  // Seconds between a rank's arrivals.
};

uint64_t seed_of(unsigned from, unsigned to, uint64_t number) {
  return (number * kMaxRanks + from) * kMaxRanks + to;
}

class Rank {
 public:
  Rank(const Plan& plan, Board& board, unsigned self)
      : plan_(plan),
        board_(board),
        self_(self),
        node_(self % 2 == 0 ? Site::near : Site::far),
        endpoint_(node_, {.depth = kDepth,
                          .capacity = std::max<size_t>({kSmall, plan.longest, plan.length})}),
        next_target_(self) {}

  void run() {
    board_.addresses.at(self_) = endpoint_.address();
    board_.listening.reach();
    board_.listening.await(plan_.ranks);
    for (Deadline stall(kStallMs); !is_done();) {
      post_sends();
      const bool sent = take_send_completions();
      if (take_messages() || sent) {
        stall = Deadline(kStallMs);
      } else {
        pause(stall);
      }
    }
    board_.finished.reach();
    board_.finished.await(plan_.ranks - (plan_.victim != kNobody ? 1 : 0));
    take_messages();
    if (!is_done()) throw std::runtime_error("a message came after the end of its stream");
  }

 private:
  struct Peer {
    uint64_t posted = 0;
    uint64_t received = 0;
    bool failed = false;
    std::array<uint8_t, kGrhSize> first_grh{};
  };

  [[nodiscard]] size_t length_of(uint64_t seed) const {
    if (plan_.length != 0) return plan_.length;
    const uint64_t hash = seed * 0x9e3779b97f4a7c15 >> 32;
    return hash / 16 % ((hash % 16 == 0 ? plan_.longest : kSmall) + 1);
  }

  [[nodiscard]] bool has_more_for(unsigned rank) const {
    if (rank == self_) return false;
    if (rank == plan_.victim) return !peers_.at(rank).failed;
    const uint64_t total = board_.totals.at(self_).at(rank);
    return total == 0 || peers_.at(rank).posted < total;
  }

  [[nodiscard]] bool is_done() const {
    for (unsigned rank = 0; rank != plan_.ranks; ++rank) {
      if (has_more_for(rank)) return false;
      if (rank == self_ || rank == plan_.victim) continue;
      const uint64_t total = board_.totals.at(rank).at(self_);
      if (total == 0 || peers_.at(rank).received != total) return false;
    }
    return in_flight_.empty();
  }

  void fix_totals() {
    for (unsigned rank = 0; rank != plan_.ranks; ++rank) {
      board_.totals.at(self_).at(rank) = peers_.at(rank).posted + plan_.messages;
    }
    totals_fixed_ = true;
  }

  void post_sends() {
    if (plan_.first != kNobody && plan_.first != self_ && peers_heard_ == 0) return;
    if (!totals_fixed_ && board_.released.is_reached()) fix_totals();
    for (unsigned passed = 0; passed != plan_.ranks && in_flight_.size() != kDepth;) {
      ++passed;
      next_target_ = (next_target_ + 1) % plan_.ranks;
      if (!has_more_for(next_target_)) continue;
      const uint64_t seed = seed_of(self_, next_target_, peers_.at(next_target_).posted++);
      endpoint_.send(board_.addresses.at(next_target_), seed, length_of(seed),
                     {.opcode = IBV_WR_SEND_WITH_IMM, .immediate = self_});
      in_flight_.push_back(seed);
      passed = 0;
    }
  }

  bool take_send_completions() {
    const size_t before = in_flight_.size();
    for (ibv_wc wc{}; ibv_poll_cq(endpoint_.outbox().cq(), 1, &wc) > 0; in_flight_.pop_front()) {
      if (in_flight_.empty()) throw std::runtime_error("a completion for no request");
      require_equal("the next completed send", wc.wr_id, in_flight_.front());
      const unsigned rank = wc.wr_id % kMaxRanks;
      const bool failed = wc.status != IBV_WC_SUCCESS;
      if (failed ? rank != plan_.victim : peers_.at(rank).failed) {
        throw std::runtime_error("from rank " + std::to_string(self_) + " to " +
                                 std::to_string(rank) + ": " + ibv_wc_status_str(wc.status));
      }
      if (failed) ++board_.failed;
      peers_.at(rank).failed = failed;
    }
    return in_flight_.size() != before;
  }

  bool take_messages() {
    unsigned taken = 0;
    for (ibv_wc wc{}; taken != kDepth && ibv_poll_cq(endpoint_.inbox().cq(), 1, &wc) > 0; ++taken) {
      const unsigned rank = wc.imm_data;
      require_equal("a receive's status", wc.status, IBV_WC_SUCCESS);
      require_equal("src_qp", wc.src_qp, board_.addresses.at(rank).qpn);
      const uint64_t number = peers_.at(rank).received++;
      const uint64_t seed = seed_of(rank, self_, number);
      endpoint_.inbox().verify(wc, seed, length_of(seed));
      const std::span grh(endpoint_.inbox().header_of(wc), kGrhSize);
      if (number == 0) std::ranges::copy(grh, peers_.at(rank).first_grh.begin());
      if (!std::ranges::equal(grh, peers_.at(rank).first_grh))
        throw std::runtime_error("the source address has changed");
      // Only another sender's message may overtake a large one.
      if (plan_.ranks == 2) require_equal("the receive that completed", wc.wr_id, number);
      endpoint_.inbox().post_again(endpoint_.qp(), wc);
      if (number == 0 && ++peers_heard_ == plan_.ranks - 1) board_.flowing.reach();
    }
    if (taken == 0) return false;
    board_.received += taken;
    const double now = monotonic_seconds();
    const double gap = now - std::exchange(last_arrival_, now).value_or(now);
    if (gap > board_.longest_gaps.at(self_)) board_.longest_gaps.at(self_) = gap;
    return true;
  }

  // Many processes that poll would leave no time for the kernel to move packets.
  void pause(Deadline& stall) const {
    if (plan_.ranks > 2) sleep_ms(static_cast<int>(8 * plan_.ranks));
    stall.pause("any progress");
  }

  const Plan& plan_;
  Board& board_;
  unsigned self_;
  Node node_;
  RdEndpoint endpoint_;
  std::array<Peer, kMaxRanks> peers_{};
  std::deque<uint64_t> in_flight_;
  unsigned next_target_;
  unsigned peers_heard_ = 0;
  bool totals_fixed_ = false;
  std::optional<double> last_arrival_;
};

Plan parse(int argc, char** argv) {
  static constexpr option kOptions[] = {
      {"ranks", required_argument, nullptr, 'r'},   {"messages", required_argument, nullptr, 'm'},
      {"longest", required_argument, nullptr, 'l'}, {"length", required_argument, nullptr, 'n'},
      {"first", required_argument, nullptr, 'f'},   {"victim", required_argument, nullptr, 'v'},
      {"hold", no_argument, nullptr, 'h'},          {nullptr, 0, nullptr, 0}};
  Plan plan;
  const std::map<int, unsigned*> numbers{{'r', &plan.ranks},   {'m', &plan.messages},
                                         {'l', &plan.longest}, {'n', &plan.length},
                                         {'f', &plan.first},   {'v', &plan.victim}};
  for (int key = 0; (key = getopt_long(argc, argv, "", kOptions, nullptr)) != -1;) {
    if (key == '?') throw std::invalid_argument(kUsage);
    if (key == 'h') {
      plan.hold = true;
    } else {
      *numbers.at(key) = std::stoul(optarg);
    }
  }
  if (plan.ranks < 2 || plan.ranks > kMaxRanks || plan.messages == 0) {
    throw std::invalid_argument(kUsage);
  }
  return plan;
}

void announce(const std::string& line) {
  std::puts(line.c_str());
  check(std::fflush(stdout), "fflush");
}

// The others would wait minutes for a rank that has failed. Only the victim dies of SIGKILL.
void stop_when_a_rank_fails() {
  struct sigaction action {};
  action.sa_flags = SA_SIGINFO | SA_NOCLDSTOP | SA_RESTART;
  action.sa_sigaction = [](int /*signal*/, siginfo_t* child, void* /*context*/) {
    if (child->si_status != 0 && child->si_status != SIGKILL) _exit(100 + child->si_status);
  };
  check(sigaction(SIGCHLD, &action, nullptr), "sigaction");
}

bool run(const Plan& plan) {
  stop_when_a_rank_fails();
  const Shared<Board> board;
  const bool interrupted = plan.hold || plan.victim != kNobody;
  if (!interrupted) board->released.reach();

  std::deque<Child> ranks;
  std::string pids = "processes";
  for (unsigned rank = 0; rank != plan.ranks; ++rank) {
    ranks.emplace_back([&] { Rank(plan, *board, rank).run(); });
    pids += " " + std::to_string(ranks.back().pid());
  }
  announce(pids);
  if (interrupted) {
    board->flowing.await(plan.ranks);
    announce("flowing");
    if (plan.victim != kNobody) ranks.at(plan.victim).kill();
    while (plan.hold && std::getchar() == '\n')
      announce("so far " + std::to_string(board->received));
    board->released.reach();
  }
  for (Child& rank : ranks) {
    if (rank.pid() != 0 && !rank.succeeds()) return false;
  }
  announce(std::to_string(board->received) + " messages checked, " + std::to_string(board->failed) +
           " sends failed, longest gap " +
           std::to_string(std::lround(
               1000 * *std::max_element(board->longest_gaps.begin(), board->longest_gaps.end()))) +
           " ms");
  return true;
}

}  // namespace
}  // namespace verbshim::test

int main(int argc, char** argv) try {
  return verbshim::test::run(verbshim::test::parse(argc, argv)) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
