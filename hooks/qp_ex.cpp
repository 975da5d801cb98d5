#include "hooks/qp_ex.h"

#include <array>
#include <cstring>
#include <utility>

namespace verbshim {
namespace {

// ibv_qp_ex ends in a table of entry points that grows between releases. All take integers and
// pointers, six at most, so one signature passes any of them on in its registers.
using Entry = long (*)(ibv_qp_ex*, long, long, long, long, long);
constexpr size_t kFirstEntry = offsetof(ibv_qp_ex, wr_atomic_cmp_swp);
constexpr size_t kMostEntries = 32;

Entry* entries_of(void* qp) {
  return reinterpret_cast<Entry*>(static_cast<std::byte*>(qp) + kFirstEntry);
}

template <size_t kIndex>
long pass_on(ibv_qp_ex* qp, long a, long b, long c, long d, long e) {
  auto* real = reinterpret_cast<ibv_qp_ex*>(reinterpret_cast<QpProxy*>(qp)->sends_through);
  real->wr_id = qp->wr_id;
  real->wr_flags = qp->wr_flags;
  return entries_of(real)[kIndex](real, a, b, c, d, e);
}

template <size_t... kIndex>
constexpr std::array<Entry, kMostEntries> passers(std::index_sequence<kIndex...> /*all*/) {
  return {pass_on<kIndex>...};
}

}  // namespace

void make_extended(const Platform& platform, QpProxy& proxy) {
  if (proxy.sends_through != nullptr) {
    if (ibv_qp_to_qp_ex(proxy.sends_through) == nullptr) return;
    constexpr auto kPassers = passers(std::make_index_sequence<kMostEntries>());
    const size_t count = (platform.extended_flag_offset - kFirstEntry) / sizeof(Entry);
    for (size_t i = 0; i < std::min(count, kMostEntries); ++i) {
      if (entries_of(proxy.sends_through)[i] != nullptr) entries_of(&proxy)[i] = kPassers[i];
    }
  }
  memcpy(&proxy.room[platform.extended_flag_offset], &platform.extended_flag,
         sizeof(platform.extended_flag));
}

}  // namespace verbshim
