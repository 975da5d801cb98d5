#pragma once

#include <infiniband/verbs.h>

#include <algorithm>
#include <span>
#include <vector>

namespace verbshim {

// Completions that wait in software, oldest first. The owner's lock guards it.
class CompletionRing {
 public:
  explicit CompletionRing(size_t capacity) : entries_(capacity) {}

  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] bool full() const { return size_ == entries_.size(); }

  void push(const ibv_wc& wc) {
    entries_[tail()] = wc;
    ++size_;
  }

  // The free entries that lie together behind the last one. commit() adds those that were filled.
  std::span<ibv_wc> free_run() {
    return std::span(entries_).subspan(tail(),
                                       std::min(entries_.size() - size_, entries_.size() - tail()));
  }
  void commit(size_t count) { size_ += count; }

  int take(int count, ibv_wc* wc) {
    const size_t taken = std::min<size_t>(count, size_);
    for (size_t i = 0; i < taken; ++i) {
      wc[i] = entries_[head_];
      if (++head_ == entries_.size()) head_ = 0;
    }
    size_ -= taken;
    return static_cast<int>(taken);
  }

  // Never makes it smaller than its contents.
  void set_capacity(size_t capacity) {
    std::rotate(entries_.begin(), entries_.begin() + static_cast<ptrdiff_t>(head_), entries_.end());
    head_ = 0;
    entries_.resize(std::max(size_, capacity));
  }

 private:
  [[nodiscard]] size_t tail() const {
    const size_t end = head_ + size_;
    return end < entries_.size() ? end : end - entries_.size();
  }

  std::vector<ibv_wc> entries_;
  size_t head_ = 0;
  size_t size_ = 0;
};

}  // namespace verbshim
