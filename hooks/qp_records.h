#pragma once

#include "hooks/cq_table.h"

namespace verbshim {

// Owns a record of what the program has asked of each of its queue pairs, real or emulated.
class QpRecords {
 public:
  struct Record {
    std::optional<CqTable::Claim> sends;
    std::optional<CqTable::Claim> receives;
    ibv_qp_cap cap{};
    bool signals_all = false;
    ibv_qp_attr attr{};
  };

  explicit QpRecords(DeviceContext& ctx) : ctx_(ctx) {}

  void add(const ibv_qp* qp, std::unique_ptr<Record> record);
  // Returns null for a queue pair that one of the vendor's own verbs made.
  std::unique_ptr<Record> remove(const ibv_qp* qp);
  void clear() { records_.clear(); }

  void note_modification(const ibv_qp* qp, const ibv_qp_attr& attr, int mask);
  void note_fatal(const ibv_qp* qp);
  bool signals_all(const ibv_qp* qp);
  // As ibv_query_qp() on `qp`, whose real queue pair is `real`. Throws.
  void query(ibv_qp* qp, ibv_qp* real, ibv_qp_attr& attr, ibv_qp_init_attr& init);

 private:
  ibv_qp_state present_state(ibv_qp* real, ibv_qp_state requested);

  DeviceContext& ctx_;
  Lock lock_;  // A leaf. Guards the map and the records.
  std::unordered_map<const ibv_qp*, std::unique_ptr<Record>> records_;
};

}  // namespace verbshim
