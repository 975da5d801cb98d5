#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <functional>

#include "common/scope.h"
#include "emul/srq/depth_policy.h"

namespace verbshim {

// Makes the peer of an RC member retry without end, and soon, when it finds no receive posted.
// Staging can run dry where the SRQ has not, and the peer must not pay for that.
//
// With rdma_cm this end chooses the peer's rnr_retry. With ibv_modify_qp() it can set only
// min_rnr_timer, and assumes that the peer's rnr_retry equals its own. It owns an entry in a
// process-wide table, which process_lock() guards; its own fields are atomic.
class RnrOverride : NonCopyable {
 public:
  static constexpr uint8_t kRetryForEver = 7;

  RnrOverride(uint64_t node_guid, uint32_t qp_num);
  ~RnrOverride();

  // Has `apply` make the program's modification, with our timer where that is safe. Returns what
  // the peer does from now on.
  RnrBehaviour modify(const ibv_qp_attr& attr, int mask,
                      const std::function<void(const ibv_qp_attr&, int)>& apply);
  // Puts the program's own value in the result of a query.
  void show(ibv_qp_attr& attr) const;

  // For the hook on librdmacm. Thread-safe.

  // `node_guid` is called only if some device has a member of this number.
  static bool covers(uint32_t qp_num, const std::function<uint64_t()>& node_guid);
  // Whether this thread's last call of rdma_cm fetched the attributes for RTS.
  static void note_cm_command(bool fetches_rts);

 private:
  const uint64_t node_guid_;
  const uint32_t qp_num_;
  // Other threads may query the queue pair during a modification.
  std::atomic<RnrBehaviour> peer_{RnrBehaviour::retries};
  std::atomic<bool> shortens_timer_{false};
  std::atomic<uint8_t> programs_timer_{0};
};

}  // namespace verbshim
