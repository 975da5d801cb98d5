#include "emul/transport/frame_slab.h"

#include <algorithm>

namespace verbshim {

void FrameSlab::add(Chunks& chunks) {
  const size_t were_free = free();
  frames_.resize(std::max(frames_.size(), size() + chunks.size() * kChunkFrames));
  next_free_ = frames_.data() + were_free;
  for (const PinnedBuffer& chunk : chunks) {
    for (size_t i = 0; i < kChunkFrames; ++i) {
      give_back({chunk.data() + i * wire::kFrameBytes, chunk.lkey()});
    }
  }
  chunks_.splice(chunks_.end(), chunks);
}

FrameSlab::Chunks FrameSlab::trim(size_t kept) {
  Chunks unused;
  if (size() < kept + kChunkFrames || free() < kChunkFrames) return unused;
  // The frames that are taken next are then neighbours, which lets other chunks fall free.
  std::ranges::sort(frames_.data(), next_free_, {}, &Frame::data);
  for (auto next = chunks_.begin(); next != chunks_.end() && size() >= kept + kChunkFrames;) {
    const auto chunk = next++;
    const auto at = [&](const std::byte* address) {
      return std::ranges::lower_bound(frames_.data(), next_free_, address, {}, &Frame::data);
    };
    Frame* const first = at(chunk->data());
    Frame* const last = at(chunk->data() + kChunkBytes);
    if (last - first != kChunkFrames) continue;
    next_free_ = std::copy(last, next_free_, first);
    unused.splice(unused.end(), chunks_, chunk);
  }
  return unused;
}

}  // namespace verbshim
