#include "hooks/qp_ex.h"

#include <array>
#include <cstring>
#include <utility>

#include "emul/work_batch.h"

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
  // Before wr_start has taken the vendor's lock, another thread may be using these.
  if constexpr (kFirstEntry + kIndex * sizeof(Entry) != offsetof(ibv_qp_ex, wr_start)) {
    real->wr_id = qp->wr_id;
    real->wr_flags = qp->wr_flags;
  }
  return entries_of(real)[kIndex](real, a, b, c, d, e);
}

template <size_t... kIndex>
constexpr std::array<Entry, kMostEntries> passers(std::index_sequence<kIndex...> /*all*/) {
  return {pass_on<kIndex>...};
}

WorkBatch& batch_of(ibv_qp_ex* qp) { return *reinterpret_cast<QpProxy*>(qp)->batch; }

ibv_send_wr& begin(ibv_qp_ex* qp, ibv_wr_opcode opcode) {
  return batch_of(qp).begin(opcode, qp->wr_id, qp->wr_flags);
}

// For queue pairs whose sends are emulated.
void add_builders(ibv_qp_ex& ex) {
  using Qp = ibv_qp_ex*;
  ex.wr_start = [](Qp qp) { batch_of(qp).start(); };
  ex.wr_abort = [](Qp qp) { batch_of(qp).abort(); };
  ex.wr_complete = [](Qp qp) { return batch_of(qp).complete(); };
  ex.wr_send = [](Qp qp) { begin(qp, IBV_WR_SEND); };
  ex.wr_send_imm = [](Qp qp, __be32 data) { begin(qp, IBV_WR_SEND_WITH_IMM).imm_data = data; };
  ex.wr_rdma_read = [](Qp qp, uint32_t rkey, uint64_t address) {
    begin(qp, IBV_WR_RDMA_READ).wr.rdma = {address, rkey};
  };
  ex.wr_rdma_write = [](Qp qp, uint32_t rkey, uint64_t address) {
    begin(qp, IBV_WR_RDMA_WRITE).wr.rdma = {address, rkey};
  };
  ex.wr_rdma_write_imm = [](Qp qp, uint32_t rkey, uint64_t address, __be32 data) {
    ibv_send_wr& wr = begin(qp, IBV_WR_RDMA_WRITE_WITH_IMM);
    wr.wr.rdma = {address, rkey};
    wr.imm_data = data;
  };
  ex.wr_atomic_cmp_swp = [](Qp qp, uint32_t rkey, uint64_t address, uint64_t compare,
                            uint64_t swap) {
    begin(qp, IBV_WR_ATOMIC_CMP_AND_SWP).wr.atomic = {address, compare, swap, rkey};
  };
  ex.wr_atomic_fetch_add = [](Qp qp, uint32_t rkey, uint64_t address, uint64_t add) {
    begin(qp, IBV_WR_ATOMIC_FETCH_AND_ADD).wr.atomic = {address, add, 0, rkey};
  };
  ex.wr_set_ud_addr = [](Qp qp, ibv_ah* ah, uint32_t qp_num, uint32_t qkey) {
    Work& work = batch_of(qp).current();
    work.ah = ah;
    work.qp_num = qp_num;
    work.qkey = qkey;
  };
  ex.wr_set_xrc_srqn = [](Qp qp, uint32_t number) {
    batch_of(qp).current().wr.qp_type.xrc.remote_srqn = number;
  };
  ex.wr_set_sge = [](Qp qp, uint32_t lkey, uint64_t address, uint32_t length) {
    const ibv_sge sge{address, length, lkey};
    batch_of(qp).set_sges({&sge, 1});
  };
  ex.wr_set_sge_list = [](Qp qp, size_t count, const ibv_sge* sges) {
    batch_of(qp).set_sges({sges, count});
  };
  ex.wr_set_inline_data = [](Qp qp, void* address, size_t length) {
    const ibv_data_buf buffer{address, length};
    batch_of(qp).set_inline({&buffer, 1});
  };
  ex.wr_set_inline_data_list = [](Qp qp, size_t count, const ibv_data_buf* buffers) {
    batch_of(qp).set_inline({buffers, count});
  };
}

}  // namespace

void make_extended(const Platform& platform, QpProxy& proxy, const ibv_qp_cap& cap) {
  if (proxy.sends_through != nullptr) {
    if (ibv_qp_to_qp_ex(proxy.sends_through) == nullptr) return;
    constexpr auto kPassers = passers(std::make_index_sequence<kMostEntries>());
    const size_t count = (platform.extended_flag_offset - kFirstEntry) / sizeof(Entry);
    for (size_t i = 0; i < std::min(count, kMostEntries); ++i) {
      if (entries_of(proxy.sends_through)[i] != nullptr) entries_of(&proxy)[i] = kPassers[i];
    }
  } else {
    proxy.batch = std::make_unique<WorkBatch>(*proxy.owner, cap);
    add_builders(proxy.ex);
  }
  memcpy(&proxy.room[platform.extended_flag_offset], &platform.extended_flag,
         sizeof(platform.extended_flag));
}

}  // namespace verbshim
