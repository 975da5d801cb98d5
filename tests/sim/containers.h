#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

namespace sim {

// A queue that allocates only when it is longer than ever before.
template <class T>
class Ring {
 public:
  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  T& operator[](size_t index) { return items_[(head_ + index) & (items_.size() - 1)]; }
  T& front() { return items_[head_]; }

  // The new item, which still holds whatever was there before.
  T& push() {
    if (size_ == items_.size()) reserve(size_ + 1);
    return (*this)[size_++];
  }
  void pop() {
    head_ = (head_ + 1) & (items_.size() - 1);
    --size_;
  }
  void truncate(size_t size) { size_ = size; }

 private:
  void reserve(size_t count) {
    std::vector<T> larger(count == 1 ? 1 : items_.size() * 2);
    for (size_t i = 0; i < size_; ++i) larger[i] = (*this)[i];
    items_ = std::move(larger);
    head_ = 0;
  }

  std::vector<T> items_;
  size_t head_ = 0;
  size_t size_ = 0;
};

// Owns objects under small numbers and, like the kernel, gives a freed number out again at once.
template <class T>
class Handles {
 public:
  uint32_t add(std::unique_ptr<T> item) {
    if (free_.empty()) {
      items_.push_back(std::move(item));
      return items_.size() - 1;
    }
    const uint32_t handle = free_.back();
    free_.pop_back();
    items_[handle] = std::move(item);
    return handle;
  }
  std::unique_ptr<T> take(uint32_t handle) {
    free_.push_back(handle);
    return std::move(items_[handle]);
  }
  T* find(uint32_t handle) { return handle < items_.size() ? items_[handle].get() : nullptr; }
  [[nodiscard]] uint32_t end() const { return items_.size(); }

 private:
  std::vector<std::unique_ptr<T>> items_;
  std::vector<uint32_t> free_;
};

}  // namespace sim
