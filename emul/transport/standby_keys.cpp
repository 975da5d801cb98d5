#include "emul/transport/standby_keys.h"

namespace verbshim {

bool MirroredKeys::add_inline_data(std::span<std::byte> area) try {
  if (!inline_data_) inline_data_ = mirror_.device.register_memory(pd_, area.data(), area.size());
  return true;
} catch (const std::exception&) {
  return false;
}

ibv_sge* MirroredKeys::translate(std::span<const ibv_sge> sges) {
  if (sges.size() > std::min<size_t>(kMaxSges, mirror_.device.limits().max_sge)) return nullptr;
  ibv_sge* next = translated_.data();
  for (const ibv_sge& sge : sges) {
    const bool is_inline =
        inline_data_ &&
        sge.addr - reinterpret_cast<uintptr_t>(inline_data_->addr) < inline_data_->length;
    const std::optional<uint32_t> lkey =
        is_inline ? inline_data_->lkey : mirror_.lkey_for(sge.lkey);
    if (!lkey) return nullptr;
    *next++ = {sge.addr, sge.length, *lkey};
  }
  return translated_.data();
}

std::optional<wire::KeyAnswer> MirroredKeys::answer(uint32_t rkey) {
  if (has_refused_) return std::nullopt;
  const std::optional<uint32_t> key = mirror_.rkey_for(rkey, original_pd_);
  if (key) told_.insert(rkey);
  has_refused_ = !key;
  return wire::KeyAnswer{rkey, key.value_or(kInvalid)};
}

}  // namespace verbshim
