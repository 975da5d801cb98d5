#pragma once

#include <infiniband/verbs.h>

namespace verbshim {

// What a completion on a pool's CQs is for.
enum class WorkKind : uint8_t {
  receive,
  frame,
  rdma,
  payload,
  raw_receive,
  raw_send,
  // The rest belong to no connection.
  plain_send,
  datagram_receive,
  datagram_send,
  local,
};

inline bool is_raw(WorkKind kind) {
  return kind == WorkKind::raw_receive || kind == WorkKind::raw_send;
}

// A wr_id holds the kind, the index of its owner in some table, and a count.
inline uint64_t make_wr_id(uint32_t index, WorkKind kind, uint16_t count = 0) {
  return uint64_t{index} << 32 | uint32_t{static_cast<uint8_t>(kind)} << 16 | count;
}
inline WorkKind kind_of(const ibv_wc& wc) { return static_cast<WorkKind>(wc.wr_id >> 16 & 0xff); }
inline uint32_t index_of(const ibv_wc& wc) { return wc.wr_id >> 32; }
inline uint16_t count_of(const ibv_wc& wc) { return static_cast<uint16_t>(wc.wr_id); }

}  // namespace verbshim
