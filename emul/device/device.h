#pragma once

#include <cstddef>
#include <memory>

#include "common/error.h"
#include "common/log.h"
#include "common/scope.h"
#include "emul/device/device_ops.h"

namespace verbshim {

// Destroys a verbs object. A device that refuses keeps it until the context closes, so a passing
// fault is worth one more try.
template <typename T>
struct VerbsDeleter {
  int (*verb)(T*) = nullptr;

  void operator()(T* object) const {
    const NoCancel no_cancel;
    const int saved_errno = errno;
    if (verb(object) != 0 && verb(object) != 0) log(LogLevel::info, "cannot free a verbs object");
    errno = saved_errno;
  }
};

template <typename T>
using Owned = std::unique_ptr<T, VerbsDeleter<T>>;

// Destroys the object now. If the device refuses, this keeps it and throws.
template <typename T>
void destroy_or_keep(Owned<T>& object) {
  if (object) check(object.get_deleter().verb(object.get()));
  [[maybe_unused]] const T* gone = object.release();
}

// RLIMIT_MEMLOCK in bytes; UINT64_MAX if there is none.
uint64_t lockable_bytes();

// One open context, seen from underneath the hooks. It owns the table of the vendor's verbs, which
// changes only while the context opens, and so needs no lock. Calls that make something throw.
class Device {
 public:
  Device(ibv_context* context, const DeviceOps& vendor) : ops(vendor), context_(context) {}

  DeviceOps ops;

  [[nodiscard]] ibv_context* context() const { return context_; }
  [[nodiscard]] const char* name() const { return context_->device->name; }
  [[nodiscard]] bool is_iwarp() const {
    return context_->device->transport_type == IBV_TRANSPORT_IWARP;
  }

  // Valid after query(), which runs before anything is emulated.
  [[nodiscard]] const ibv_device_attr& limits() const { return limits_.orig_attr; }
  void query();

  [[nodiscard]] Owned<ibv_pd> alloc_pd() const;
  [[nodiscard]] Owned<ibv_comp_channel> create_channel() const;
  // A CQ of the plugin's own, whose events the program never sees.
  [[nodiscard]] Owned<ibv_cq> create_cq(int entries, ibv_comp_channel* channel) const;
  // A CQ that holds completions of the program's CQ `visible`, and has that as its cq_context.
  [[nodiscard]] Owned<ibv_cq> create_backing_cq(ibv_cq& visible, int entries, int vector) const;
  [[nodiscard]] Owned<ibv_ah> create_ah(ibv_pd* pd, ibv_ah_attr attr) const;
  [[nodiscard]] Owned<ibv_mr> register_memory(ibv_pd* pd, void* address, size_t length) const;

  // A queue pair of the plugin's own, whose events the program never sees.
  [[nodiscard]] Owned<ibv_qp> create_hidden_qp(ibv_pd* pd, ibv_cq* send_cq, ibv_cq* recv_cq,
                                               ibv_qp_cap& cap, ibv_srq* srq = nullptr,
                                               ibv_qp_type type = IBV_QPT_RC) const;
  [[nodiscard]] Owned<ibv_srq> create_hidden_srq(ibv_pd* pd, uint32_t entries) const;
  // The real queue pair under a proxy.
  [[nodiscard]] Owned<ibv_qp> create_qp(ibv_qp_init_attr_ex& attr) const;
  // These return an errno.
  int modify(ibv_qp* qp, ibv_qp_attr attr, int mask) const;
  int query(ibv_qp* qp, ibv_qp_attr& attr, int mask, ibv_qp_init_attr& init) const;
  int move_to(ibv_qp* qp, ibv_qp_state state) const;
  int move_to_init(ibv_qp* qp, uint8_t port) const;

  // The qp_context or cq_context of the plugin's own objects.
  static void* hidden_mark();
  // Whether this thread is now making such an object.
  static bool making_hidden_object();

  // Marks this thread as being inside the vendor's create_qp. ionic's calls the context's
  // create_qp_ex, and the hook must pass that call on as it is.
  struct CreatingQp : ThreadScope<CreatingQp> {};
  // Marks this thread as only trying a verb, or as reporting a failure itself.
  struct Probing : ThreadScope<Probing> {};

 private:
  [[noreturn]] void fail_to_make(const char* what, bool is_memory = false) const;
  void initialise(ibv_cq& cq, ibv_comp_channel* channel, void* cq_context) const;

  ibv_context* context_;
  ibv_device_attr_ex limits_{};
};

// Zeroed, page-aligned memory that the device may write and a forked child does not inherit.
class PinnedBuffer {
 public:
  PinnedBuffer(const Device& device, ibv_pd* pd, size_t length);

  [[nodiscard]] std::byte* data() const { return pages_.get(); }
  [[nodiscard]] size_t size() const { return pages_.get_deleter().length; }
  [[nodiscard]] uint32_t lkey() const { return region_->lkey; }

 private:
  struct Unmap {
    size_t length;
    void operator()(std::byte* pages) const;
  };

  std::unique_ptr<std::byte, Unmap> pages_;
  Owned<ibv_mr> region_;
};

}  // namespace verbshim
