#include "hooks/qp_ex.h"

#include <cstring>

namespace verbshim {
namespace {

// ibv_qp_ex ends in a table of entry points that grows between releases. All take integers and
// pointers, six at most, so one signature passes any of them on in its registers.
using Entry = long (*)(ibv_qp_ex*, long, long, long, long, long);
constexpr size_t kFirstEntry = offsetof(ibv_qp_ex, wr_atomic_cmp_swp);
constexpr size_t kMaxEntries = 32;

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
constexpr std::array<Entry, kMaxEntries> passers(std::index_sequence<kIndex...> /*all*/) {
  return {pass_on<kIndex>...};
}

WorkBatch& batch_of(ibv_qp_ex* qp) { return reinterpret_cast<QpProxy*>(qp)->batch; }

ibv_send_wr& begin(ibv_qp_ex* qp, ibv_wr_opcode opcode) {
  return batch_of(qp).begin(opcode, qp->wr_id, qp->wr_flags);
}

using Qp = ibv_qp_ex*;

void add_builders(ibv_qp_ex& ex) {
  ex.wr_start = [](Qp qp) { batch_of(qp).start(); };
  ex.wr_abort = [](Qp qp) { batch_of(qp).abort(); };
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
  ex.wr_send_inv = [](Qp qp, uint32_t rkey) {
    begin(qp, IBV_WR_SEND_WITH_INV).invalidate_rkey = rkey;
  };
  ex.wr_local_inv = [](Qp qp, uint32_t rkey) {
    begin(qp, IBV_WR_LOCAL_INV).invalidate_rkey = rkey;
  };
  ex.wr_bind_mw = [](Qp qp, ibv_mw* window, uint32_t rkey, const ibv_mw_bind_info* target) {
    begin(qp, IBV_WR_BIND_MW).bind_mw = {window, rkey, *target};
  };
  ex.wr_set_xrc_srqn = [](Qp qp, uint32_t number) {
    batch_of(qp).current().wr.qp_type.xrc.remote_srqn = number;
  };
  ex.wr_set_sge = [](Qp qp, uint32_t lkey, uint64_t address, uint32_t length) {
    batch_of(qp).set_sge({address, length, lkey});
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

void mark_extended(const Platform& platform, QpProxy& proxy) {
  memcpy(&proxy.room[platform.extended_flag_offset], &platform.extended_flag,
         sizeof(platform.extended_flag));
}

constexpr uint64_t kSendOps = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
constexpr uint64_t kWriteOps = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;

uint64_t reliable_ops(const Device& device) {
  constexpr uint64_t kAtomics =
      IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
  return kSendOps | kWriteOps | IBV_QP_EX_WITH_RDMA_READ |
         (device.limits().atomic_cap != IBV_ATOMIC_NONE ? kAtomics : 0);
}

void check_send_ops(const ibv_qp_init_attr_ex& attr, uint64_t supported) {
  if ((attr.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0 &&
      (attr.send_ops_flags & ~supported) != 0) {
    fail(EOPNOTSUPP);
  }
}

}  // namespace

void check_pooled_send_ops(const Device& device, const ibv_qp_init_attr_ex& attr) {
  check_send_ops(attr,
                 reliable_ops(device) | (attr.qp_type == IBV_QPT_UD ? 0 : window_ops(device)));
}

void check_direct_send_ops(const Device& device, const ibv_qp_init_attr_ex& attr) {
  if (attr.qp_type == IBV_QPT_UD) return check_send_ops(attr, kSendOps);
  const uint64_t ops = attr.qp_type == IBV_QPT_RC ? reliable_ops(device) : kSendOps | kWriteOps;
  check_send_ops(attr, ops | window_ops(device));
}

void add_pooled_builders(const Platform& platform, QpProxy& proxy,
                         const ibv_qp_init_attr_ex& attr) {
  if ((attr.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) == 0) return;
  proxy.batch.reserve(attr.cap, nullptr, nullptr);
  add_builders(proxy.ex);
  proxy.ex.wr_complete = [](Qp qp) {
    QueuePair& owner = *reinterpret_cast<QpProxy*>(qp)->owner;
    return batch_of(qp).hand_to([&](std::span<const Work> batch) { return owner.post_all(batch); });
  };
  proxy.ex.wr_set_ud_addr = [](Qp qp, ibv_ah* ah, uint32_t qp_num, uint32_t qkey) {
    Work& work = batch_of(qp).current();
    work.ah = ah;
    work.qp_num = qp_num;
    work.qkey = qkey;
  };
  mark_extended(platform, proxy);
}

void add_direct_builders(const Platform& platform, const DeviceOps& vendor, QpProxy& proxy,
                         const ibv_qp_cap& cap) {
  if (proxy.sends_through != nullptr) {
    proxy.batch.reserve(cap, vendor.post_send, proxy.sends_through);
  } else {
    proxy.batch.reserve(cap, proxy.qp.context->ops.post_send, &proxy.qp);
  }
  ibv_qp_ex& ex = proxy.ex;
  add_builders(ex);
  ex.wr_complete = [](Qp qp) { return batch_of(qp).post(); };
  ex.wr_set_ud_addr = [](Qp qp, ibv_ah* ah, uint32_t qp_num, uint32_t qkey) {
    batch_of(qp).current().wr.wr.ud = {ah, qp_num, qkey};
  };
  mark_extended(platform, proxy);
}

void pass_builders_on(const Platform& platform, QpProxy& proxy) {
  if (ibv_qp_to_qp_ex(proxy.sends_through) == nullptr) return;
  constexpr auto kPassers = passers(std::make_index_sequence<kMaxEntries>());
  const size_t count = (platform.extended_flag_offset - kFirstEntry) / sizeof(Entry);
  for (size_t i = 0; i < std::min(count, kMaxEntries); ++i) {
    if (entries_of(proxy.sends_through)[i] != nullptr) entries_of(&proxy)[i] = kPassers[i];
  }
  mark_extended(platform, proxy);
}

}  // namespace verbshim
