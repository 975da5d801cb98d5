#pragma once

#include <array>
#include <map>
#include <string>
#include <vector>

#include "tests/verbs/rig.h"

namespace verbshim::test {

enum class Side { native, emulated };
enum class Region { lasting, passing, read_only, unknown };
enum class Fate { delivered, too_long, bad_key };

struct Piece {
  uint32_t length;
  Region region;
};
using EntrySpec = std::vector<Piece>;

struct MemberSpec {
  ibv_qp_type type;
  size_t srq;
  size_t cq;
  bool plain;     // Has its own receive queue.
  bool extended;  // Made by ibv_create_qp_ex.
};

struct SendSpec {
  uint32_t length;
  ibv_wr_opcode opcode;
  bool solicited;
  Fate fate = Fate::delivered;
};

inline bool is_fatal(Fate fate, ibv_qp_type type) {
  return fate == Fate::bad_key || (fate == Fate::too_long && type != IBV_QPT_UD);
}

std::string join(const std::vector<std::string>& parts);

// One side of the differential test. Each action returns once its effects have happened, with what
// the program saw as text in which objects go by their index. Three things are left out of that
// text: the sender's status for a message that fails (a documented difference), the order between
// completions of different work queues (unspecified), and Soft-RoCE's departures from the
// specification, each noted where it is evened out.
class World {
 public:
  static constexpr size_t kSrqs = 2;
  static constexpr size_t kCqs = 2;
  static constexpr size_t kMembers = 6;

  explicit World(Side side);

  std::string create_srq(size_t srq, uint32_t depth, uint32_t sges);
  std::string modify_srq(size_t srq, ibv_srq_attr attr, int mask);
  std::string post(size_t srq, const std::vector<EntrySpec>& list, size_t& accepted);
  // Entries posted in Region::passing before this now have a dead key.
  std::string register_again();

  std::string create_member(size_t index, const MemberSpec& spec);
  std::string query(size_t index);
  std::string misuse(size_t index);
  std::string fail(size_t index);
  std::string reset(size_t index);
  std::string destroy(size_t index);

  std::string send(size_t index, const SendSpec& message);
  std::string send_to_empty(size_t index, uint32_t length);
  std::string send_plain(size_t index, uint32_t length);
  std::string member_writes(size_t index, bool fails);

  std::string arm(size_t cq, bool solicited_only);
  // Everything that has completed, with the bytes received.
  std::string poll(size_t cq, size_t batch);
  // Asynchronous and completion events, sorted. Waits for `expected` of them.
  std::vector<std::string> take_events(size_t expected);

 private:
  struct Member {
    MemberSpec spec{};
    Link link;
    bool failed = false;
    bool owes_last_wqe = false;
  };
  struct Posted {
    std::vector<Entry> pieces;
    Fate fate = Fate::delivered;
  };

  ibv_cq* cq_at(size_t cq) const { return cq == 0 ? rig_.cq.get() : extended_cq_.cq.get(); }
  ibv_sge place(const Piece& piece, Posted& posted);
  void mark_failed(Member& member);
  void await_write(const Member& member);
  // Moves completions to polled_ until `cq` has given all that are due.
  void collect(size_t cq, size_t batch);
  std::string describe(const ibv_wc& wc, size_t index);
  std::string describe(const ibv_async_event& event);
  size_t index_of(uint32_t qp_num) const;

  const Side side_;
  Rig rig_;
  ExtendedCq extended_cq_;
  bool plugin_polls_extended_ = false;
  Mr passing_;
  Mr read_only_;
  std::array<Srq, kSrqs> srqs_;
  std::array<Member, kMembers> members_;

  uint64_t last_id_ = 0;
  std::map<uint64_t, Posted> posted_;
  std::array<std::vector<uint64_t>, kSrqs> waiting_;  // Ids, oldest first.
  std::array<size_t, kCqs> due_{};
  // By CQ, then by work queue.
  std::array<std::map<size_t, std::vector<std::string>>, kCqs> polled_;
};

}  // namespace verbshim::test
