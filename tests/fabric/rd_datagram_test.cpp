// To the program, a reliable datagram queue pair is still a UD queue pair.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "tests/fabric/rd_endpoint.h"

namespace verbshim::test {
namespace {

class RdDatagram : public testing::Test {
 protected:
  Node near_{Site::near};
  Node far_{Site::far};
  RdEndpoint sender_{near_, {.send_ops = kSendOps, .sges = 3, .inline_bytes = 64}};
  RdEndpoint receiver_{far_, {.sges = 3}};
};

TEST_F(RdDatagram, MessagesOfMixedSizesArriveWholeAndInOrder) {
  constexpr std::array<size_t, 14> kLengths{0,    1, 7,     4096, 4097,  8191, 8192,
                                            8193, 3, kLong, 0,    kLong, 8192, 64};
  for (size_t i = 0; i != kLengths.size(); ++i) sender_.send(receiver_.address(), i, kLengths[i]);
  for (size_t i = 0; i != kLengths.size(); ++i) receiver_.expect(i, kLengths[i]);
  sender_.outbox().confirm(0, kLengths.size());
  EXPECT_TRUE(stays_empty(receiver_.inbox().cq()));
}

TEST_F(RdDatagram, CompletionsNameBothQueuePairs) {
  uint64_t receive_id = 0;
  for (const size_t length : {kShort, kLong}) {
    sender_.send(receiver_.address(), length, length);
    const ibv_wc sent = next_success(sender_.outbox().cq());
    EXPECT_EQ(sent.opcode, IBV_WC_SEND);
    EXPECT_EQ(sent.qp_num, sender_.qp()->qp_num);

    const ibv_wc received = receiver_.expect(length, length);
    EXPECT_EQ(received.wr_id, receive_id++);
    EXPECT_EQ(received.opcode, IBV_WC_RECV);
    EXPECT_EQ(received.qp_num, receiver_.qp()->qp_num);
    EXPECT_EQ(received.src_qp, sender_.qp()->qp_num);
    EXPECT_EQ(received.wc_flags & (IBV_WC_GRH | IBV_WC_WITH_IMM), IBV_WC_GRH);
  }
}

TEST_F(RdDatagram, AReplyCanBeAddressedFromTheGrh) {
  for (const size_t length : {kShort, kLong}) {
    ibv_wc wc = sender_.deliver(receiver_, 1, length);
    auto* grh = reinterpret_cast<ibv_grh*>(receiver_.inbox().header_of(wc));
    const Ah back(check(ibv_create_ah_from_wc(far_.pd(), &wc, grh, kPort), "create_ah_from_wc"));
    post_send(receiver_.qp(), {.id = 2,
                               .sge = receiver_.outbox().compose(2, kShort),
                               .ah = back.get(),
                               .qpn = wc.src_qp});
    sender_.expect(2, kShort);
    receiver_.outbox().confirm(2);
  }
}

TEST_F(RdDatagram, AWrongQkeyFailsThatMessageAlone) {
  for (const size_t length : {kShort, kLong}) {
    sender_.send(receiver_.address(), 1, kShort);
    sender_.send(receiver_.address(), 2, length, {.qkey = kQkey + 1});
    sender_.send(receiver_.address(), 3, kShort);
    sender_.outbox().confirm(1);
    EXPECT_EQ(sender_.outbox().outcome(2), IBV_WC_REM_INV_RD_REQ_ERR);
    sender_.outbox().confirm(3);
    receiver_.expect(1, kShort);
    receiver_.expect(3, kShort);
  }
}

TEST_F(RdDatagram, AQkeyWithItsTopBitSetMeansTheSendersOwn) {
  sender_.deliver(receiver_, 1, kShort, {.qkey = 0x80000000});
}

TEST_F(RdDatagram, TheQkeyCanChangeWhileConnected) {
  sender_.deliver(receiver_, 1);
  ibv_qp_attr attr{};
  attr.qkey = 7;
  ASSERT_EQ(ibv_modify_qp(receiver_.qp(), &attr, IBV_QP_QKEY), 0);
  sender_.send(receiver_.address(), 2, kShort);
  EXPECT_EQ(sender_.outbox().outcome(2), IBV_WC_REM_INV_RD_REQ_ERR);
  sender_.deliver(receiver_, 3, kShort, {.qkey = 7});
}

TEST_F(RdDatagram, ImmediateDataArrives) {
  for (const size_t length : {size_t{0}, kShort, kLong}) {
    const auto immediate = static_cast<uint32_t>(0xfedc0000 + length);
    const ibv_wc wc = sender_.deliver(receiver_, 1, length,
                                      {.opcode = IBV_WR_SEND_WITH_IMM, .immediate = immediate});
    EXPECT_TRUE(wc.wc_flags & IBV_WC_WITH_IMM);
    EXPECT_EQ(wc.imm_data, immediate);
  }
}

TEST_F(RdDatagram, InlineDataNeedsNoKeyAndIsTakenAtOnce) {
  std::array<uint8_t, 64> bytes{};
  for (uint64_t id = 0; id != 8; ++id) {
    fill_payload(bytes, id);
    const Send request{.id = id,
                       .sge = {reinterpret_cast<uintptr_t>(bytes.data()), bytes.size(), 0},
                       .flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE};
    post_send(sender_.qp(), sender_.addressed(receiver_.address(), request));
  }
  bytes.fill(0);
  for (uint64_t id = 0; id != 8; ++id) receiver_.expect(id, bytes.size());
  sender_.outbox().confirm(0, 8);
}

TEST_F(RdDatagram, OnlySignalledSendsAndFailuresComplete) {
  for (uint64_t id = 1; id <= 64; ++id) {
    const bool signalled = id % 8 == 0;
    const size_t length = id % 21 == 0 ? kLong : kShort;
    sender_.send(receiver_.address(), id, length,
                 {.flags = signalled ? unsigned{IBV_SEND_SIGNALED} : 0U});
    receiver_.expect(id, length);
    if (signalled) sender_.outbox().confirm(id);
  }
  sender_.send(receiver_.address(), 65, kShort, {.flags = 0, .qkey = kQkey + 1});
  EXPECT_EQ(sender_.outbox().outcome(65), IBV_WC_REM_INV_RD_REQ_ERR);
}

TEST_F(RdDatagram, SendsCompleteInPostingOrderAcrossPeers) {
  sender_.deliver(receiver_, 0);
  RdEndpoint late(near_, {.receiving = false});
  sender_.send(late.address(), 1, kLong);
  sender_.send(receiver_.address(), 2, kShort);
  receiver_.expect(2, kShort);
  EXPECT_TRUE(stays_empty(sender_.outbox().cq()));
  late.post_receives(1);
  sender_.outbox().confirm(1, 2);
  late.expect(1, kLong);
}

TEST_F(RdDatagram, AQueuePairCanSendToItself) {
  for (const size_t length : {kShort, kLong, kShort}) {
    EXPECT_EQ(sender_.deliver(sender_, length, length).src_qp, sender_.qp()->qp_num);
  }
}

TEST_F(RdDatagram, ListsAreGatheredAndScattered) {
  RdEndpoint scattering(far_, {.receiving = false, .sges = 3});
  const Buffer from(near_.pd(), 3 * kLong);
  const Buffer to(far_.pd(), 3 * kLong);
  for (const size_t length : {kShort, kLong}) {
    // The GRH straddles the first two pieces.
    const std::array pieces{to.sge(2 * kLong, 30), to.sge(kLong, 20), to.sge(0, length - 10)};
    ASSERT_EQ(try_post_recv(scattering.qp(), 0, pieces), 0);
    const std::array sources{from.sge(kLong, 33), from.sge(0, length - 33)};
    fill_payload(from.bytes(kLong, 33), length);
    fill_payload(from.bytes(0, length - 33), length, 33);

    ibv_qp_ex* qp = ibv_qp_to_qp_ex(sender_.qp());
    const Send to_peer = sender_.addressed(scattering.address(), {});
    ibv_wr_start(qp);
    qp->wr_id = 1;
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_send(qp);
    ibv_wr_set_ud_addr(qp, to_peer.ah, to_peer.qpn, kQkey);
    ibv_wr_set_sge_list(qp, sources.size(), sources.data());
    ASSERT_EQ(ibv_wr_complete(qp), 0);

    EXPECT_EQ(next_success(scattering.inbox().cq()).byte_len, kGrhSize + length);
    check_payload(to.bytes(kLong + 10, 10), length);
    check_payload(to.bytes(0, length - 10), length, 10);
    sender_.outbox().confirm(1);
  }
}

TEST_F(RdDatagram, AnAbortedBatchSendsNothing) {
  ibv_qp_ex* qp = ibv_qp_to_qp_ex(sender_.qp());
  const Send to_peer = sender_.addressed(receiver_.address(), {});
  ibv_wr_start(qp);
  qp->wr_flags = IBV_SEND_SIGNALED;
  ibv_wr_send(qp);
  ibv_wr_set_ud_addr(qp, to_peer.ah, to_peer.qpn, kQkey);
  ibv_wr_set_inline_data(qp, qp, 8);
  ibv_wr_abort(qp);
  sender_.deliver(receiver_, 1);
}

TEST_F(RdDatagram, AMessageTooLongForItsReceiveFailsAtBothEndsAndOverwritesNothing) {
  RdEndpoint narrow(far_, {.receiving = false});
  for (const size_t length : {kShort, kLong}) {
    const Buffer memory(far_.pd(), 2 * kLong);
    const size_t room = kGrhSize + length - 1;
    post_recv(narrow.qp(), 9, memory.sge(0, room));
    sender_.send(narrow.address(), 1, length);
    EXPECT_EQ(next_completion(narrow.inbox().cq()).status, IBV_WC_LOC_LEN_ERR);
    EXPECT_EQ(sender_.outbox().outcome(1), IBV_WC_REM_INV_REQ_ERR);
    EXPECT_EQ(std::ranges::count(memory.bytes(room, 64), 0), 64);
  }
  narrow.post_receives(1);
  sender_.deliver(narrow, 2);
}

TEST_F(RdDatagram, ABadLocalKeyFailsThatSendAlone) {
  for (const size_t length : {kShort, kLong}) {
    Send request{.id = 1, .sge = sender_.outbox().compose(1, length)};
    request.sge.lkey ^= 0x5a5a00;
    EXPECT_EQ(sender_.perform(receiver_.address(), request), IBV_WC_LOC_PROT_ERR);
    sender_.deliver(receiver_, 2, length);
  }
}

TEST_F(RdDatagram, AReceiveInReadOnlyMemoryFailsAndIsNotWritten) {
  RdEndpoint careless(far_, {.receiving = false});
  const Buffer read_only(far_.pd(), 2 * kLong, 0);
  for (const size_t length : {kShort, kLong}) {
    post_recv(careless.qp(), 9, read_only.sge());
    sender_.send(careless.address(), 1, length);
    EXPECT_EQ(next_completion(careless.inbox().cq()).status, IBV_WC_LOC_PROT_ERR);
    EXPECT_NE(sender_.outbox().outcome(1), IBV_WC_SUCCESS);
    EXPECT_EQ(std::ranges::count(read_only.bytes(), 0), read_only.size());
  }
}

TEST_F(RdDatagram, AFullSendQueueRefusesMore) {
  RdEndpoint deaf(far_, {.receiving = false});
  const Send request =
      sender_.addressed(deaf.address(), {.sge = sender_.outbox().compose(0, kLong)});
  ibv_qp_attr attr{};
  ibv_qp_init_attr init{};
  ASSERT_EQ(ibv_query_qp(sender_.qp(), &attr, IBV_QP_CAP, &init), 0);
  EXPECT_EQ(init.qp_type, IBV_QPT_UD);
  for (uint32_t i = 0; i != init.cap.max_send_wr; ++i) post_send(sender_.qp(), request);
  EXPECT_EQ(try_post_send(sender_.qp(), request), ENOMEM);
  set_state(sender_.qp(), IBV_QPS_RESET);
}

TEST_F(RdDatagram, TheErrorStateFlushesBothQueuesAndResetMakesItUsableAgain) {
  RdEndpoint deaf(far_, {.receiving = false});
  sender_.deliver(receiver_, 0);
  sender_.send(deaf.address(), 1, kLong);
  set_state(sender_.qp(), IBV_QPS_ERR);
  sender_.send(receiver_.address(), 2, kShort);
  EXPECT_EQ(sender_.outbox().outcome(1), IBV_WC_WR_FLUSH_ERR);
  EXPECT_EQ(sender_.outbox().outcome(2), IBV_WC_WR_FLUSH_ERR);
  for (uint64_t id = 0; id != RdSpec{}.depth; ++id) {
    const ibv_wc wc = next_completion(sender_.inbox().cq());
    EXPECT_EQ(wc.status, IBV_WC_WR_FLUSH_ERR);
    EXPECT_EQ(wc.wr_id, id);
  }

  set_state(sender_.qp(), IBV_QPS_RESET);
  EXPECT_EQ(try_post_send(sender_.qp(), sender_.addressed(receiver_.address(), {})), EINVAL);
  activate_ud(sender_.qp());
  sender_.post_receives(1);
  sender_.deliver(receiver_, 3);
  receiver_.deliver(sender_, 4);
}

TEST_F(RdDatagram, QueuePairsShareAnSrq) {
  for (const char* emulation : {"auto", "always"}) {
    const Node node(Site::far, {{"VERBSHIM_SRQ", emulation}});
    RdEndpoint sender(near_);
    Inbox inbox(node, node.pd(), {}, kGrhSize);
    const Srq srq = node.make_srq(4);
    const QpSpec spec{.type = IBV_QPT_UD, .send_cq = inbox.cq(), .srq = srq.get()};
    const std::array members{make_qp(node.pd(), spec), make_qp(node.pd(), spec)};
    for (const Qp& member : members) activate_ud(member.get());

    for (uint64_t id = 0; id != 6; ++id) {
      ibv_qp* member = members[id % 2].get();
      const size_t length = id % 3 == 2 ? kLong : kShort;
      sender.send(address_of(member, gid_index()), id, length);
      inbox.post(srq.get(), 1);
      const ibv_wc wc = next_completion(inbox.cq());
      inbox.verify(wc, id, length);
      EXPECT_EQ(wc.qp_num, member->qp_num) << emulation;
      sender.outbox().confirm(id);
    }
  }
}

TEST_F(RdDatagram, ArmedQueuesWakeTheirChannels) {
  const Channel near_channel = near_.make_channel();
  const Channel far_channel = far_.make_channel();
  RdEndpoint from(near_, {.channel = near_channel.get()});
  RdEndpoint to(far_, {.channel = far_channel.get()});
  for (const size_t length : {kShort, kLong, kShort}) {
    ASSERT_EQ(ibv_req_notify_cq(from.outbox().cq(), 0), 0);
    ASSERT_EQ(ibv_req_notify_cq(to.inbox().cq(), 0), 0);
    from.send(to.address(), 1, length);
    EXPECT_EQ(next_cq_event(far_channel.get()), to.inbox().cq());
    EXPECT_EQ(next_cq_event(near_channel.get()), from.outbox().cq());
    to.expect(1, length);
    from.outbox().confirm(1);
  }
}

TEST_F(RdDatagram, SolicitedOnlyArmingIgnoresOtherMessages) {
  const Channel channel = far_.make_channel();
  RdEndpoint to(far_, {.channel = channel.get()});
  for (const size_t length : {kShort, kLong}) {
    ASSERT_EQ(ibv_req_notify_cq(to.inbox().cq(), 1), 0);
    sender_.deliver(to, 1, length);
    EXPECT_EQ(try_cq_event(channel.get(), 100), nullptr);
    sender_.send(to.address(), 2, length, {.flags = IBV_SEND_SIGNALED | IBV_SEND_SOLICITED});
    EXPECT_EQ(next_cq_event(channel.get()), to.inbox().cq());
    to.expect(2, length);
    sender_.outbox().confirm(2);
  }
}

}  // namespace
}  // namespace verbshim::test
