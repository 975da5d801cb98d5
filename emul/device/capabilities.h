#pragma once

#include <optional>

#include "common/lock.h"
#include "emul/device/device.h"

namespace verbshim {

// The IBV_QP_EX_WITH_* flags that the device reports for memory windows and invalidation.
inline uint64_t window_ops(const Device& device) {
  constexpr uint64_t kInvalidation = IBV_QP_EX_WITH_LOCAL_INV | IBV_QP_EX_WITH_SEND_WITH_INV;
  const unsigned flags = device.limits().device_cap_flags;
  if ((flags & (IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B)) != 0) {
    return IBV_QP_EX_WITH_BIND_MW | kInvalidation;
  }
  return ((flags & IBV_DEVICE_MEM_WINDOW) != 0 ? uint64_t{IBV_QP_EX_WITH_BIND_MW} : 0) |
         ((flags & IBV_DEVICE_MEM_MGT_EXTENSIONS) != 0 ? kInvalidation : 0);
}

// What a device can really do. Devices misreport, so an answer comes from trying the verb on
// objects of the plugin's own, once. A program that needs no emulation must see no such object, so
// a trial waits until one of its own calls has gone wrong. One that fails for another reason, such
// as a lack of memory, counts as a yes and is repeated the next time. A trial may sleep.
class Capabilities {
 public:
  explicit Capabilities(const Device& device) : device_(device) {}

  // These make no object.
  [[nodiscard]] bool reports_rc() const;
  [[nodiscard]] bool reports_srq() const;
  // Whether a completed send has surely landed, and its receive completes even if the queue pair
  // fails first. On iWARP a send completes early, and ionic's provider drops such completions.
  [[nodiscard]] bool acks_mean_delivery() const {
    constexpr uint32_t kPensando = 0x1dd8;
    return !device_.is_iwarp() && device_.limits().vendor_id != kPensando;
  }
  bool is_known_to_lack_qp_ex();
  // This asks, with the program's own objects, for a queue pair that an honest device refuses.
  bool is_known_to_lack_inline_data(ibv_pd* pd, ibv_cq* cq);

  bool has_srq();
  bool has_qp_ex();
  bool has_inline_data();
  // Whether a queue pair that is connected to itself gets its messages.
  bool loops_back();
  // Whether a modify from RTS to RTS succeeds, and fails in the error state. Here doubt is a no.
  bool modify_reveals_errors();
  // Whether an RDMA write with immediate data completes as one at its target. Doubt is a no.
  bool labels_writes_with_immediate();

 private:
  template <typename Trial>
  std::optional<bool> answer(std::optional<bool>& known, Trial trial);

  const Device& device_;

  Lock lock_;  // A leaf, held during a trial. Guards what follows.
  std::optional<bool> srq_;
  std::optional<bool> qp_ex_;
  std::optional<bool> reads_inline_size_;
  std::optional<bool> inline_data_;
  std::optional<bool> loops_back_;
  std::optional<bool> labels_writes_;
  std::optional<bool> modify_reveals_errors_;
};

}  // namespace verbshim
