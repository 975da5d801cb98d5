#include "emul/srq/rnr_override.h"

#include <set>

#include "common/lock.h"

namespace verbshim {
namespace {

constexpr uint8_t kShortestRnrTimer = 1;  // 0.01 ms. The value 0 means 655 ms.

thread_local bool rts_is_from_cm = false;

// Queue pair numbers, each with its device's GUID. process_lock() guards it. It is never destroyed,
// since verbs may be called during exit.
std::multiset<std::pair<uint32_t, uint64_t>>& overridden() {
  static auto& members = *new std::multiset<std::pair<uint32_t, uint64_t>>;
  return members;
}

}  // namespace

RnrOverride::RnrOverride(uint64_t node_guid, uint32_t qp_num)
    : node_guid_(node_guid), qp_num_(qp_num) {
  const Guard guard(process_lock());
  overridden().emplace(qp_num, node_guid);
}

RnrOverride::~RnrOverride() {
  const Guard guard(process_lock());
  overridden().erase(overridden().find({qp_num_, node_guid_}));
}

bool RnrOverride::covers(uint32_t qp_num, const std::function<uint64_t()>& node_guid) {
  {
    const Guard guard(process_lock());
    const auto first = overridden().lower_bound({qp_num, 0});
    if (first == overridden().end() || first->first != qp_num) return false;
  }
  const uint64_t guid = node_guid();
  const Guard guard(process_lock());
  return overridden().contains({qp_num, guid});
}

void RnrOverride::note_cm_command(bool fetches_rts) { rts_is_from_cm = fetches_rts; }

RnrBehaviour RnrOverride::modify(const ibv_qp_attr& attr, int mask,
                                 const std::function<void(const ibv_qp_attr&, int)>& apply) {
  const bool sets_retries = (mask & IBV_QP_RNR_RETRY) != 0;
  const bool sets_timer = (mask & IBV_QP_MIN_RNR_TIMER) != 0;
  const bool retries = sets_retries
                           ? std::exchange(rts_is_from_cm, false) || attr.rnr_retry == kRetryForEver
                           : shortens_timer_.load();
  bool shortened = false;
  if (retries && (sets_retries || sets_timer)) {
    ibv_qp_attr ours = attr;
    ours.min_rnr_timer = kShortestRnrTimer;
    try {
      apply(ours, mask | IBV_QP_MIN_RNR_TIMER);
      shortened = true;
    } catch (const std::system_error&) {
      // The device may take no timer in this transition. Any other error comes again below.
    }
  }
  if (!shortened) apply(attr, mask);

  if (sets_timer) programs_timer_ = attr.min_rnr_timer;
  if (shortened || sets_timer) shortens_timer_ = shortened;
  if (sets_retries) peer_ = retries ? RnrBehaviour::retries : RnrBehaviour::gives_up;
  if ((mask & IBV_QP_STATE) != 0 && attr.qp_state == IBV_QPS_RESET) {
    shortens_timer_ = false;
    peer_ = RnrBehaviour::retries;
  }
  return peer_;
}

void RnrOverride::show(ibv_qp_attr& attr) const {
  if (shortens_timer_) attr.min_rnr_timer = programs_timer_;
}

}  // namespace verbshim
