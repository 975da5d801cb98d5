#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <span>
#include <string>

#include "tests/support/handles.h"

namespace verbshim::test {

constexpr uint8_t kPort = 1;
constexpr int kGidIndex = 1;
constexpr unsigned kAllAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                                IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;

// $TEST_DEVICE, or "sim0".
std::string default_device_name();

// Sets an environment variable for a scope. The plugin reads its settings when a device is opened.
class ScopedEnv {
 public:
  ScopedEnv(const char* name, const std::string& value);
  ScopedEnv(const ScopedEnv&) = delete;
  ScopedEnv& operator=(const ScopedEnv&) = delete;
  ~ScopedEnv();

 private:
  const char* name_;
  bool was_set_;
  std::string previous_;
};

// For a scope, gives `value` to the setting of every verb that can be emulated, RD aside.
class ScopedEmulation {
 public:
  explicit ScopedEmulation(const char* value);

 private:
  std::list<ScopedEnv> settings_;
};

Context open_context(const std::string& name);
inline bool is_iwarp(const ibv_context* context) {
  return context->device->transport_type == IBV_TRANSPORT_IWARP;
}
Pd make_pd(ibv_context* context);

// An open device with one protection domain. It must outlive whatever it makes.
class Device {
 public:
  explicit Device(const std::string& name = default_device_name());
  explicit Device(Context context);
  // Over a context that something else closes, such as librdmacm.
  explicit Device(ibv_context* borrowed);

  [[nodiscard]] ibv_context* context() const { return pd_->context; }
  [[nodiscard]] ibv_pd* pd() const { return pd_.get(); }
  [[nodiscard]] ibv_device_attr attributes() const;
  [[nodiscard]] ibv_gid gid(int index = kGidIndex) const;

  [[nodiscard]] Channel make_channel() const;
  [[nodiscard]] Cq make_cq(int entries = 256, ibv_comp_channel* channel = nullptr) const;
  [[nodiscard]] Srq make_srq(uint32_t max_wr, uint32_t max_sge = 1) const;
  [[nodiscard]] Ah make_ah(const ibv_gid& destination, int source_index = kGidIndex) const;

 private:
  Context context_;
  Pd pd_;
};

ibv_ah_attr route_to(const ibv_gid& destination, int source_index = kGidIndex);

// Zeroed, page-aligned, registered memory.
class Buffer {
 public:
  Buffer(ibv_pd* pd, size_t size, unsigned access = kAllAccess);
  // Work requests address this buffer from `iova` instead of by its virtual address.
  Buffer(ibv_pd* pd, size_t size, unsigned access, uint64_t iova);

  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] uint8_t* data() const { return memory_.get(); }
  [[nodiscard]] std::span<uint8_t> bytes() const { return {data(), size_}; }
  [[nodiscard]] std::span<uint8_t> bytes(size_t offset, size_t length) const {
    return bytes().subspan(offset, length);
  }
  [[nodiscard]] ibv_mr* mr() const { return mr_.get(); }
  [[nodiscard]] uint32_t rkey() const { return mr_->rkey; }
  [[nodiscard]] uint64_t address(size_t offset = 0) const { return iova_ + offset; }
  [[nodiscard]] ibv_sge sge() const { return sge(0, size_); }
  [[nodiscard]] ibv_sge sge(size_t offset, size_t length) const {
    return {address(offset), static_cast<uint32_t>(length), mr_->lkey};
  }
  // Keeps the memory.
  void deregister() { mr_.reset(); }

 private:
  struct Unmap {
    size_t size;
    void operator()(uint8_t* memory) const;
  };
  static std::unique_ptr<uint8_t, Unmap> map(size_t size);

  size_t size_;
  std::unique_ptr<uint8_t, Unmap> memory_;
  uint64_t iova_;
  Mr mr_;
};

}  // namespace verbshim::test
