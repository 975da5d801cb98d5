#pragma once

#include <cstdint>
#include <span>

#include "tests/support/device.h"

namespace verbshim::test {

constexpr uint32_t kQkey = 0x11111111;
constexpr uint32_t kGrhSize = 40;

struct QpSpec {
  ibv_qp_type type = IBV_QPT_RC;
  ibv_cq* send_cq = nullptr;
  ibv_cq* recv_cq = nullptr;  // Null means send_cq.
  ibv_srq* srq = nullptr;     // With an SRQ the receive capacities are passed as 0.
  uint32_t send_depth = 64;
  uint32_t recv_depth = 64;
  uint32_t sges = 1;
  uint32_t inline_bytes = 0;
  uint64_t send_ops = 0;  // IBV_QP_EX_WITH_*; any of them selects ibv_create_qp_ex.
};

ibv_qp_init_attr init_attr(const QpSpec& spec);
Qp make_qp(ibv_pd* pd, const QpSpec& spec);

// Where a queue pair is. Plain data, fit for a pipe or shared memory.
struct Address {
  ibv_gid gid;
  uint32_t qpn;
};

Address address_of(ibv_qp* qp, int gid_index = kGidIndex);

struct LinkSpec {
  uint8_t rnr_retry = 7;      // Without end.
  uint8_t min_rnr_timer = 8;  // 0.16 ms.
  uint8_t timeout = 17;       // 0.5 s.
  uint8_t retry_count = 7;
  ibv_mtu mtu = IBV_MTU_1024;
  unsigned access = kAllAccess;
  int gid_index = kGidIndex;
};

// RESET to INIT, then INIT to RTS (RTR for an XRC receiver), for RC, UC and XRC.
void to_init(ibv_qp* qp, const LinkSpec& link = {});
void to_ready(ibv_qp* qp, const Address& peer, const LinkSpec& link = {});
// Both steps, for one end or for two queue pairs of this process.
void connect(ibv_qp* qp, const Address& peer, const LinkSpec& link = {});
void connect_pair(ibv_qp* one, ibv_qp* other, const LinkSpec& link = {});
// RESET to RTS for UD.
void activate_ud(ibv_qp* qp, uint32_t qkey = kQkey);

void set_state(ibv_qp* qp, ibv_qp_state state);
ibv_qp_state state_of(ibv_qp* qp);

// One work request with at most one SGE; an SGE of length 0 is left out.
struct Send {
  uint64_t id = 0;
  ibv_sge sge{};
  ibv_wr_opcode opcode = IBV_WR_SEND;
  unsigned flags = IBV_SEND_SIGNALED;
  uint32_t immediate = 0;  // As it travels; also the rkey to invalidate.
  uint64_t remote_address = 0;
  uint32_t rkey = 0;
  ibv_ah* ah = nullptr;  // With qpn and qkey, for UD.
  uint32_t qpn = 0;
  uint32_t qkey = kQkey;
};

// The try_ forms return the verb's result instead of throwing.
int try_post_send(ibv_qp* qp, const Send& send);
int try_post_recv(ibv_qp* qp, uint64_t id, std::span<const ibv_sge> sges);
int try_post_recv(ibv_srq* srq, uint64_t id, std::span<const ibv_sge> sges);
void post_send(ibv_qp* qp, const Send& send);
void post_recv(ibv_qp* qp, uint64_t id, const ibv_sge& sge);
void post_recv(ibv_srq* srq, uint64_t id, const ibv_sge& sge);

}  // namespace verbshim::test
