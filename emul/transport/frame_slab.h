#pragma once

#include <list>
#include <vector>

#include "common/list.h"
#include "emul/device/device.h"
#include "emul/transport/wire.h"

namespace verbshim {

class FrameChannel;
struct AwaitsFrame;  // Tags channels that have a long frame to send, and no memory for it.

// Pinned memory for one frame.
struct Frame {
  std::byte* data = nullptr;
  uint32_t lkey = 0;
};

// Owns the pinned frames of one protection domain, which all its connections share. The pool's lock
// guards it.
class FrameSlab {
 public:
  static constexpr uint32_t kChunkFrames = 16;  // They fill whole pages.
  static constexpr size_t kChunkBytes = size_t{kChunkFrames} * wire::kFrameBytes;
  // Pinning and unpinning can sleep, so chunks are made and destroyed without the lock.
  using Chunks = std::list<PinnedBuffer>;

  List<FrameChannel, AwaitsFrame> waiting;

  [[nodiscard]] size_t size() const { return chunks_.size() * kChunkFrames; }
  [[nodiscard]] size_t free() const { return next_free_ - frames_.data(); }
  // The frame that take() would give.
  [[nodiscard]] const Frame& top() const { return next_free_[-1]; }
  Frame take() { return *--next_free_; }
  void give_back(const Frame& frame) { *next_free_++ = frame; }

  void add(Chunks& chunks);
  // Removes chunks that are not in use, for as long as `kept` frames remain.
  Chunks trim(size_t kept);

 private:
  Chunks chunks_;
  std::vector<Frame> frames_;  // A stack of the free ones, with room for all.
  Frame* next_free_ = nullptr;
};

}  // namespace verbshim
