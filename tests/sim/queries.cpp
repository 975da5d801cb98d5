// What a device says about itself, including the answers that libibverbs would get from the kernel.

#include <endian.h>

#include <algorithm>
#include <cstring>

#include "tests/sim/objects.h"

namespace sim {
namespace {

__be64 guid_of(const Host& host) { return htobe64(0x0200'0000'0000'0001U + host.index); }

int gid_count() { return network().personality.link == Link::infiniband ? 1 : 2; }

int query_device(ibv_context* context, const ibv_query_device_ex_input* /*input*/,
                 ibv_device_attr_ex* result, size_t size) {
  const Lock lock(context);
  if (fails("query_device")) return errno;
  ibv_device_attr_ex extended{};
  ibv_device_attr& attr = extended.orig_attr;
  attr.node_guid = attr.sys_image_guid = guid_of(host_of(context));
  attr.max_mr_size = UINT64_MAX;
  attr.page_size_cap = 4096;
  attr.max_qp = attr.max_cq = attr.max_mr = attr.max_mw = attr.max_pd = attr.max_ah = 1 << 20;
  attr.max_qp_wr = max_queue_depth;
  attr.device_cap_flags = IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
  const Personality& personality = network().personality;
  attr.max_sge = static_cast<int>(personality.max_recv_sge);
  attr.max_sge_rd = std::min(attr.max_sge, static_cast<int>(personality.max_read_sge));
  if (personality.srq_claim != SrqClaim::none) attr.max_srq = attr.max_srq_wr = 1024;
  if (personality.srq_claim >= SrqClaim::refused) attr.max_srq_sge = 1;
  attr.max_cqe = max_cq_entries;
  attr.max_qp_rd_atom = attr.max_qp_init_rd_atom = personality.has_rc ? max_reads : 0;
  attr.atomic_cap = is_iwarp() ? IBV_ATOMIC_NONE : IBV_ATOMIC_HCA;
  attr.max_mcast_grp = attr.max_mcast_qp_attach = is_iwarp() ? 0 : 64;
  attr.max_pkeys = attr.phys_port_cnt = 1;
  extended.device_cap_flags_ex = attr.device_cap_flags;
  extended.phys_port_cnt_ex = 1;
  std::memset(result, 0, size);
  std::memcpy(result, &extended, std::min(size, sizeof extended));
  return 0;
}

int query_port(ibv_context* context, uint8_t port, ibv_port_attr* attr) {
  const Lock lock(context);
  if (fails("query_port")) return errno;
  if (port != 1) return EINVAL;
  const bool infiniband = network().personality.link == Link::infiniband;
  *attr = {};
  attr->state = IBV_PORT_ACTIVE;
  attr->max_mtu = attr->active_mtu = IBV_MTU_4096;
  attr->gid_tbl_len = gid_count();
  attr->max_msg_sz = max_message;
  attr->pkey_tbl_len = infiniband ? 2 : 1;
  attr->lid = infiniband ? host_of(context).index + 1 : 0;
  attr->link_layer = infiniband ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET;
  return 0;
}

int query_gid(ibv_context* context, uint32_t port, uint32_t index, ibv_gid_entry& entry) {
  const Lock lock(context);
  if (fails("query_gid")) return errno;
  if (port != 1 || index >= static_cast<uint32_t>(gid_count())) return errno = EINVAL;
  const Link link = network().personality.link;
  entry = {.gid = gid_of(host_of(context), static_cast<int>(index)),
           .gid_index = index,
           .port_num = port,
           .gid_type = link == Link::roce_v2   ? IBV_GID_TYPE_ROCE_V2
                       : link == Link::roce_v1 ? IBV_GID_TYPE_ROCE_V1
                                               : IBV_GID_TYPE_IB,
           .ndev_ifindex = 0};
  if (!network().personality.has_ipv4) entry.gid = {.raw = {0x02, 0x00, 0x5e, 0x00, 0x53, 0x01}};
  return 0;
}

}  // namespace

void add_query_ops(Ops& ops) {
  ops.set(ops.slots.query_device_ex, query_device);
  ops.set(ops.slots.query_device_ex, query_port, 2);
}

SIM_EXPORT __be64 ibv_get_device_guid(ibv_device* device) {
  return guid_of(*static_cast<Host*>(device));
}

SIM_EXPORT int _ibv_query_gid_ex(ibv_context* context, uint32_t port_num, uint32_t gid_index,
                                 ibv_gid_entry* entry, uint32_t /*flags*/, size_t /*entry_size*/) {
  return query_gid(context, port_num, gid_index, *entry);
}

SIM_EXPORT ssize_t _ibv_query_gid_table(ibv_context* context, ibv_gid_entry* entries,
                                        size_t max_entries, uint32_t /*flags*/,
                                        size_t /*entry_size*/) {
  if (max_entries < static_cast<size_t>(gid_count())) return -EINVAL;
  for (int i = 0; i < gid_count(); ++i) {
    if (const int error = query_gid(context, 1, i, entries[i])) return -error;
  }
  return gid_count();
}

SIM_EXPORT int ibv_query_gid(ibv_context* context, uint8_t port_num, int index, ibv_gid* gid) {
  ibv_gid_entry entry{};
  if (query_gid(context, port_num, index, entry) != 0) return -1;
  *gid = entry.gid;
  return 0;
}

// Private to libibverbs, whose ibv_init_ah_from_wc needs it. 1 stands for RoCE v2.
SIM_EXPORT int ibv_query_gid_type(ibv_context* context, uint8_t port, unsigned index, int* type) {
  ibv_gid_entry entry{};
  if (query_gid(context, port, index, entry) != 0) return -1;
  *type = entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? 1 : 0;
  return 0;
}

SIM_EXPORT int ibv_query_pkey(ibv_context* /*context*/, uint8_t port_num, int index, __be16* pkey) {
  *pkey = index == 0 ? 0xffff : htobe16(0x8001);
  return port_num == 1 && index <= (is_infiniband() ? 1 : 0) ? 0 : -1;
}

}  // namespace sim
