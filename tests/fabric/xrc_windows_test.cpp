// Memory windows and invalidation through XRC send queue pairs.

#include <gtest/gtest.h>

#include "tests/fabric/xrc_endpoint.h"

namespace verbshim::test {
namespace {

int free_window(ibv_mw* window) { return ibv_dealloc_mw(window); }
using Window = Handle<ibv_mw, free_window>;

constexpr uint64_t kWindowOps = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE |
                                IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV |
                                IBV_QP_EX_WITH_SEND_WITH_INV;

// An SRQ and a send queue pair in one protection domain, and the receive queue pair for the peer.
struct End {
  explicit End(Site site) : node(site) {}

  Node node;
  Domain domain = private_domain(node);
  XrcTarget target{node, domain.get()};
  Qp receiver = make_receiver(domain.get());
  Buffer memory{target.pd(), 4096, kAllAccess | IBV_ACCESS_MW_BIND};
  Cq cq = node.make_cq();
  Qp sender =
      make_qp(target.pd(), {.type = IBV_QPT_XRC_SEND, .send_cq = cq.get(), .send_ops = kWindowOps});
};

class XrcWindows : public testing::Test {
 protected:
  XrcWindows() {
    connect_pair(owner_.sender.get(), peer_.receiver.get());
    connect_pair(peer_.sender.get(), owner_.receiver.get());
  }

  Window make_window(ibv_mw_type type) const {
    return Window(check(ibv_alloc_mw(owner_.target.pd(), type), "ibv_alloc_mw"));
  }
  [[nodiscard]] ibv_mw_bind_info first_bytes() const {
    return {owner_.memory.mr(), owner_.memory.address(), 64, IBV_ACCESS_REMOTE_WRITE};
  }
  // Posts the binding of a type 2 window, and gives it its new rkey at once, as programs do.
  void bind(ibv_mw& window, uint64_t id) const {
    ibv_qp_ex* qp = ibv_qp_to_qp_ex(owner_.sender.get());
    const ibv_mw_bind_info range = first_bytes();
    ibv_wr_start(qp);
    qp->wr_id = id;
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_bind_mw(qp, &window, ibv_inc_rkey(window.rkey), &range);
    check(ibv_wr_complete(qp), "ibv_wr_complete");
    window.rkey = ibv_inc_rkey(window.rkey);
  }
  static void post(const End& from, End& to, const Send& request) {
    check(try_post_xrc(from.sender.get(), request, {}, to.target.number()), "ibv_post_send");
  }
  ibv_wc_status access_through(uint32_t rkey, ibv_wr_opcode opcode) {
    Send request = remote_access(0, opcode, peer_.memory.sge(0, 64), owner_.memory);
    request.rkey = rkey;
    post(peer_, owner_, request);
    return next_completion(peer_.cq.get()).status;
  }

  End owner_{Site::near};
  End peer_{Site::far};
};

TEST_F(XrcWindows, WindowOfType1GivesThePeerItsAccessAndNoMore) {
  const Window window = make_window(IBV_MW_TYPE_1);
  ibv_mw_bind request{7, IBV_SEND_SIGNALED, first_bytes()};
  ASSERT_EQ(ibv_bind_mw(owner_.sender.get(), window.get(), &request), 0);
  const ibv_wc wc = next_success(owner_.cq.get());
  EXPECT_EQ(wc.wr_id, 7U);
  EXPECT_EQ(wc.opcode, IBV_WC_BIND_MW);
  EXPECT_EQ(wc.qp_num, owner_.sender->qp_num);

  fill_payload(peer_.memory.bytes(0, 64), 1);
  ASSERT_EQ(access_through(window->rkey, IBV_WR_RDMA_WRITE), IBV_WC_SUCCESS);
  check_payload(owner_.memory.bytes(0, 64), 1);
  EXPECT_EQ(access_through(window->rkey, IBV_WR_RDMA_READ), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(XrcWindows, BindingsAndInvalidationsKeepTheirPlaceAmongSends) {
  const Window window = make_window(IBV_MW_TYPE_2);
  std::vector<ibv_wc_opcode> posted;
  for (uint64_t id = 0; id < 6; id += 3) {
    post(owner_, peer_, {.id = id, .sge = owner_.memory.sge(0, 8)});
    bind(*window, id + 1);
    post(owner_, peer_, {.id = id + 2, .opcode = IBV_WR_LOCAL_INV, .immediate = window->rkey});
    posted.insert(posted.end(), {IBV_WC_SEND, IBV_WC_BIND_MW, IBV_WC_LOCAL_INV});
  }
  for (uint64_t id = 0; id < posted.size(); ++id) {
    const ibv_wc wc = next_success(owner_.cq.get());
    EXPECT_EQ(wc.wr_id, id);
    EXPECT_EQ(wc.opcode, posted[id]);
  }
}

TEST_F(XrcWindows, SendInvalidatesTheWindowAndSaysWhich) {
  const Window window = make_window(IBV_MW_TYPE_2);
  for (const uint32_t length : {0, 100}) {
    // Soft-RoCE binds a type 2 window again only once it is invalid.
    bind(*window, 0);
    next_success(owner_.cq.get());
    post(peer_, owner_,
         {.sge = peer_.memory.sge(0, length),
          .opcode = IBV_WR_SEND_WITH_INV,
          .immediate = window->rkey});
    const ibv_wc wc = next_success(owner_.target.inbox().cq());
    EXPECT_EQ(wc.byte_len, length);
    EXPECT_EQ(wc.wc_flags & (IBV_WC_WITH_INV | IBV_WC_WITH_IMM), unsigned{IBV_WC_WITH_INV});
    EXPECT_EQ(wc.invalidated_rkey, window->rkey);
    EXPECT_EQ(next_success(peer_.cq.get()).opcode, IBV_WC_SEND);
  }
  EXPECT_EQ(access_through(window->rkey, IBV_WR_RDMA_WRITE), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(XrcWindows, SendThatInvalidatesNoWindowFailsItsQueuePair) {
  post(peer_, owner_,
       {.sge = peer_.memory.sge(0, 8), .opcode = IBV_WR_SEND_WITH_INV, .immediate = 0x123456});
  EXPECT_NE(next_completion(peer_.cq.get()).status, IBV_WC_SUCCESS);
  EXPECT_EQ(state_of(peer_.sender.get()), IBV_QPS_ERR);
  EXPECT_TRUE(stays_empty(owner_.target.inbox().cq()));
}

TEST_F(XrcWindows, FailedInvalidationFlushesWhatFollowsUntilAReset) {
  post(owner_, peer_, {.opcode = IBV_WR_LOCAL_INV, .immediate = 0x123456});
  post(owner_, peer_, {.id = 1, .sge = owner_.memory.sge(0, 8)});
  EXPECT_NE(next_completion(owner_.cq.get()).status, IBV_WC_SUCCESS);
  EXPECT_EQ(next_completion(owner_.cq.get()).status, IBV_WC_WR_FLUSH_ERR);
  EXPECT_TRUE(stays_empty(peer_.target.inbox().cq()));

  set_state(owner_.sender.get(), IBV_QPS_RESET);
  set_state(peer_.receiver.get(), IBV_QPS_RESET);
  connect_pair(owner_.sender.get(), peer_.receiver.get());
  const Window window = make_window(IBV_MW_TYPE_2);
  bind(*window, 2);
  EXPECT_EQ(next_success(owner_.cq.get()).wr_id, 2U);
}

}  // namespace
}  // namespace verbshim::test
