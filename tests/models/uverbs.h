#pragma once

#include <rdma/ib_user_verbs.h>

#include "tests/models/file.h"

namespace model {

// An open device. As on Linux 6.12, libibverbs makes contexts, CQs and queue pairs by ioctl(), and
// may give the other commands by write().
class Uverbs final : public File {
 public:
  explicit Uverbs(Host& host) : host_(host) {}
  ~Uverbs() override;

  int write(std::span<const uint8_t> bytes) override;
  int ioctl(ib_uverbs_ioctl_hdr& header) override;
  [[nodiscard]] Host* doorbells() const override { return &host_; }

  struct Command;
  class Call;

 private:
  template <class T>
  [[nodiscard]] T* find(uint64_t handle) const {
    return handle < objects_.size() ? dynamic_cast<T*>(objects_[handle].get()) : nullptr;
  }
  // Handles are the lowest free numbers, as the kernel's are.
  uint32_t add(std::unique_ptr<Object> object);
  // Returns null if something depends on the object.
  std::unique_ptr<Object> take(uint32_t handle);

  // In uverbs_write.cpp.
  int dispatch(uint32_t number, const Command& command);
  int query_device(const Command& command) const;
  int alloc_pd(const Command& command);
  int reg_mr(const Command& command);
  int create_ah(const Command& command);
  int resize_cq(const Command& command);
  int modify_qp(const Command& command);
  int query_qp(const Command& command);
  int destroy_cq(const Command& command);
  int destroy_qp(const Command& command);

  // In uverbs_ioctl.cpp.
  [[nodiscard]] ibv_gid_entry gid_entry(uint32_t index) const;
  int query_gid_table(Call& call) const;
  int query_gid(Call& call) const;
  int create_cq(Call& call);
  int create_qp(Call& call);

  Host& host_;
  std::vector<std::unique_ptr<Object>> objects_;
};

struct Pd : Object {
  uint32_t number = 0;
};

// A completion channel, or a descriptor for asynchronous events.
struct EventFile final : File {
  std::shared_ptr<sim::EventPipe> pipe;

  static int open(size_t record_size);
  // Null for any other descriptor.
  static std::shared_ptr<sim::EventPipe> pipe_of(int64_t fd);
};

}  // namespace model
