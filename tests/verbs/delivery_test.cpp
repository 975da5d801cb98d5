// Which entry a message takes, and what lands in it.

#include <arpa/inet.h>
#include <gtest/gtest.h>

#include <cstring>

#include "tests/verbs/rig.h"

namespace verbshim::test {
namespace {

class SrqDelivery : public testing::TestWithParam<ibv_qp_type> {
 protected:
  const uint32_t header = header_size(GetParam());
  Rig rig{{.sges = 4}};
};

INSTANTIATE_TEST_SUITE_P(, SrqDelivery, testing::Values(IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD),
                         [](const auto& test) { return type_name(test.param); });

TEST_P(SrqDelivery, CarriesEveryByteOfEachLength) {
  const Link link = rig.link(GetParam());
  for (const uint32_t length : {0, 1, 7, 255, 256, 257, 1024}) rig.exchange(link, length);
  if (GetParam() == IBV_QPT_UD) return;
  for (const uint32_t length : {1025, 4096, 30'001}) rig.exchange(link, length);
}

TEST_P(SrqDelivery, TakesTheOldestEntryAcrossMembers) {
  const auto links = rig.links(4, GetParam());
  const auto entries = rig.post_many(24, 300);
  for (uint32_t i = 0; i < entries.size(); ++i) {
    rig.receive(entries[i], rig.send(links[i * i / 3 % links.size()], 200 + i));
  }
}

TEST_P(SrqDelivery, OneBufferServesEveryMemberInTurn) {
  const auto links = rig.links(12, GetParam());
  for (const Link& link : links) rig.exchange(link);
}

TEST_P(SrqDelivery, OneMemberOfSeveralTakesEveryEntryInABurst) {
  const auto entries = rig.post_many(48, 200);
  const auto links = rig.links(3, GetParam());
  std::vector<Message> messages(entries.size());
  for (Message& message : messages) message = rig.start_send(links[1], 150);
  for (size_t i = 0; i < entries.size(); ++i) rig.receive(entries[i], messages[i]);
}

TEST_P(SrqDelivery, ScattersOverSeveralRegions) {
  const Link link = rig.link(GetParam());
  Arena other(Buffer(rig.device.pd(), 4096));
  const Entry first = rig.inbox.take(header + 3);
  const Entry second = other.take(500);
  const Entry last = rig.inbox.take(400);
  const ibv_sge unused{.addr = 1, .length = 0, .lkey = first.sge.lkey};
  const ibv_sge list[] = {first.sge, unused, second.sge, last.sge};
  ASSERT_EQ(try_post_recv(rig.srq.get(), 9, list), 0);

  const Message message = rig.send(link, 600);
  EXPECT_EQ(next_success(rig.cq.get()).byte_len, header + 600);
  check_payload(first.bytes.subspan(header), message.seed);
  check_payload(second.bytes, message.seed, 3);
  check_payload(last.bytes.first(97), message.seed, 503);
  Arena::check_guards(first, first.bytes.size());
  Arena::check_guards(second, second.bytes.size());
  Arena::check_guards(last, 97);
}

TEST_P(SrqDelivery, ReportsImmediateDataOnlyWhenSent) {
  const Link link = rig.link(GetParam());
  const auto entries = rig.post_many(2, 100);
  const Send immediate{.opcode = IBV_WR_SEND_WITH_IMM, .immediate = htonl(0xfeedf00d)};
  const ibv_wc wc = rig.receive(entries[0], rig.send(link, 10, immediate));
  EXPECT_TRUE((wc.wc_flags & IBV_WC_WITH_IMM) != 0 && wc.imm_data == immediate.immediate);
  EXPECT_EQ(rig.receive(entries[1], rig.send(link, 10)).wc_flags & IBV_WC_WITH_IMM, 0U);
}

TEST_P(SrqDelivery, AddressesRegionsByTheirIova) {
  const Link link = rig.link(GetParam());
  Arena shifted(Buffer(rig.device.pd(), 4096, IBV_ACCESS_LOCAL_WRITE, uint64_t{0x7123} << 32));
  Arena from_zero(Buffer(rig.device.pd(), 4096, IBV_ACCESS_LOCAL_WRITE, 0));
  for (Arena* arena : {&shifted, &from_zero}) {
    const Entry entry = arena->take(500);
    post_recv(rig.srq.get(), entry.id, entry.sge);
    rig.receive(entry, rig.send(link, 300));
  }
}

TEST_P(SrqDelivery, ResetMemberIsReusedAndTakesNoEntry) {
  auto links = rig.links(2, GetParam());
  const auto entries = rig.post_many(6, 100);
  for (size_t i = 0; i < entries.size(); ++i) {
    set_state(links[0].member.get(), IBV_QPS_RESET);
    rig.renew(links[0]);
    rig.receive(entries[i], rig.send(links[i % 2], 50));
  }
  rig.expect_quiet();
}

TEST_P(SrqDelivery, DestroyedMemberTakesNoEntry) {
  for (const Entry& entry : rig.post_many(4, 100)) {
    const Link link = rig.link(GetParam());
    rig.receive(entry, rig.send(link, 50));
  }
  rig.expect_quiet();
}

TEST(SrqMembers, OfAllTypesShareOneQueue) {
  Rig rig;
  std::vector<Link> links;
  for (const ibv_qp_type type : rig.types({IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD})) {
    links.push_back(rig.link(type));
  }
  const auto entries = rig.post_many(9, 400);
  for (size_t i = 0; i < entries.size(); ++i) {
    rig.receive(entries[i], rig.send(links[i % links.size()], 333));
  }
}

TEST(SrqMembers, TakeEntriesInArrivalOrderWhileNobodyPolls) {
  Rig rig;
  const auto links = rig.links(3);
  const auto entries = rig.post_many(30, 100);
  std::vector<Message> messages;
  for (size_t i = 0; i < entries.size(); ++i) messages.push_back(rig.send(links[i * i % 3], 64));
  for (size_t i = 0; i < entries.size(); ++i) rig.receive(entries[i], messages[i]);
}

TEST(SrqMembers, ReceiveInReadyToReceive) {
  Rig rig;
  const Entry entry = rig.post(100);
  const Link link = rig.link(IBV_QPT_UD);
  set_state(link.member.get(), IBV_QPS_RESET);
  ibv_qp_attr attr{};
  attr.qp_state = IBV_QPS_INIT;
  attr.port_num = kPort;
  attr.qkey = kQkey;
  const int mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
  check(ibv_modify_qp(link.member.get(), &attr, mask), "ibv_modify_qp");
  set_state(link.member.get(), IBV_QPS_RTR);
  rig.receive(entry, rig.send(link, 20));
}

TEST(SrqMembers, OfSeveralQueuesAndDomainsStayApart) {
  Rig rig;
  const Pd pd = make_pd(rig.device.context());
  Arena memory(Buffer(pd.get(), 16384));
  ibv_srq_init_attr init{.srq_context = nullptr, .attr = {15, 1, 0}};
  const Srq second(check(ibv_create_srq(pd.get(), &init), "ibv_create_srq"));
  const Cq other_cq = rig.device.make_cq();
  ibv_cq* const cqs[] = {rig.cq.get(), other_cq.get()};
  std::vector<Link> links;
  for (ibv_cq* cq : cqs) {
    links.push_back(rig.link_to({.recv_cq = cq, .srq = rig.srq.get()}));
    links.push_back(rig.link_to({.recv_cq = cq, .srq = second.get()}, {}, pd.get()));
  }
  std::vector<Entry> entries;
  for (int i = 0; i < 6; ++i) {
    entries.push_back(rig.post(200));
    entries.push_back(memory.take(200));
    post_recv(second.get(), entries.back().id, entries.back().sge);
  }
  for (size_t i = 0; i < entries.size(); ++i) {
    const Message message = rig.send(links[i % 4], 123);
    Rig::check_delivery(next_completion(cqs[i % 4 / 2]), entries[i], message);
  }
}

TEST(SrqMembers, DatagramNamesItsSenderWellEnoughToReply) {
  Rig rig;
  const Link link = rig.link(IBV_QPT_UD);
  const Entry entry = rig.post(200);
  ibv_wc wc = rig.receive(entry, rig.send(link, 50));
  ASSERT_EQ(wc.src_qp, link.sender->qp_num);
  ibv_grh grh{};
  std::memcpy(&grh, entry.bytes.data(), sizeof grh);
  const Ah back(check(ibv_create_ah_from_wc(rig.device.pd(), &wc, &grh, kPort), "reply address"));

  const Entry reply = rig.outbox.take(entry.bytes.size() + kGrhSize);
  post_recv(link.sender.get(), reply.id, reply.sge);
  fill_payload(entry.bytes, 77);
  post_send(link.member.get(), {.sge = entry.sge, .ah = back.get(), .qpn = wc.src_qp});
  Rig::check_delivery(next_completion(rig.peer_cq.get()), reply,
                      {77, entry.sge.length, kGrhSize, link.sender->qp_num});
}

TEST(SrqMembers, SendAndReadThroughTheExtendedInterface) {
  Rig rig;
  // Zeroed parameters of rdma_cm would allow no RDMA read.
  const Link link = rig.link_to(
      {.srq = rig.srq.get(), .send_ops = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_READ},
      LinkSpec{});
  ibv_qp_ex* qp = ibv_qp_to_qp_ex(link.member.get());
  ASSERT_NE(qp, nullptr);
  const Entry remote = rig.outbox.take(300);
  const Entry local = rig.inbox.take(300);
  const Entry echo = rig.outbox.take(300);
  fill_payload(remote.bytes, 5);
  post_recv(link.sender.get(), echo.id, echo.sge);

  ibv_wr_start(qp);
  qp->wr_id = 11;
  qp->wr_flags = IBV_SEND_SIGNALED;
  ibv_wr_rdma_read(qp, rig.outbox.buffer().rkey(), remote.sge.addr);
  ibv_wr_set_sge(qp, local.sge.lkey, local.sge.addr, local.sge.length);
  ASSERT_EQ(ibv_wr_complete(qp), 0);
  EXPECT_EQ(next_success(rig.cq.get()).wr_id, 11U);

  ibv_wr_start(qp);
  qp->wr_id = 12;
  ibv_wr_send(qp);
  ibv_wr_set_sge_list(qp, 1, &local.sge);
  ASSERT_EQ(ibv_wr_complete(qp), 0);
  EXPECT_EQ(next_success(rig.cq.get()).wr_id, 12U);
  Rig::check_delivery(next_completion(rig.peer_cq.get()), echo, {5, 300, 0, link.sender->qp_num});
  rig.exchange(link);
}

TEST(SrqMembers, MadePlainlyHaveNoExtendedInterface) {
  Rig rig;
  EXPECT_EQ(ibv_qp_to_qp_ex(rig.link().member.get()), nullptr);
}

TEST(SrqMembers, TalkToEachOther) {
  Rig rig;
  const QpSpec spec{.send_cq = rig.cq.get(), .srq = rig.srq.get()};
  const Qp one = make_qp(rig.device.pd(), spec);
  const Qp other = make_qp(rig.device.pd(), spec);
  connect_pair(one.get(), other.get());
  const Entry source = rig.inbox.take(90);
  fill_payload(source.bytes, 3);
  const Entry entry = rig.post(90);
  post_send(one.get(), {.sge = source.sge, .flags = 0});
  rig.receive(entry, {3, 90, 0, other->qp_num});
}

TEST(SrqMembers, DeliverWhatWasAcknowledgedBeforeTheyFail) {
  Rig rig;
  const auto links = rig.links(2);
  const Entry entry = rig.post(100);
  const Message message = rig.send(links[0], 80);
  set_state(links[0].member.get(), IBV_QPS_ERR);
  rig.receive(entry, message);
}

TEST(SrqEntries, WithoutAnSgeTakeAnEmptyMessage) {
  Rig rig;
  const Link link = rig.link();
  ASSERT_EQ(try_post_recv(rig.srq.get(), 42, {}), 0);
  rig.send(link, 0);
  const ibv_wc wc = next_success(rig.cq.get());
  EXPECT_TRUE(wc.wr_id == 42 && wc.byte_len == 0);
}

TEST(SrqEntries, AreTakenButNotWrittenByAWriteWithImmediate) {
  Rig rig;
  for (const ibv_qp_type type : rig.types({IBV_QPT_RC, IBV_QPT_UC})) {
    const Link link = rig.link(type);
    const Entry entry = rig.post(8);
    const Entry target = rig.inbox.take(3000);
    const Message message = rig.send(link, 3000,
                                     {.opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
                                      .immediate = 99,
                                      .remote_address = target.sge.addr,
                                      .rkey = rig.inbox.buffer().rkey()});
    const ibv_wc wc = next_success(rig.cq.get());
    EXPECT_TRUE(wc.wr_id == entry.id && wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM);
    EXPECT_TRUE(wc.byte_len == 3000 && wc.imm_data == 99);
    check_payload(target.bytes, message.seed);
    Arena::check_guards(entry, 0);
  }
}

TEST(SrqEntries, WithoutAnSgeTakeAShortWriteWithImmediate) {
  Rig rig;
  const Link link = rig.link();
  const Entry target = rig.inbox.take(4);
  ASSERT_EQ(try_post_recv(rig.srq.get(), 42, {}), 0);
  rig.send(link, 4,
           {.opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
            .remote_address = target.sge.addr,
            .rkey = rig.inbox.buffer().rkey()});
  const ibv_wc wc = next_success(rig.cq.get());
  EXPECT_TRUE(wc.wr_id == 42 && wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM && wc.byte_len == 4);
}

TEST(SrqEntries, AreCheckedOnlyAsFarAsTheyAreWritten) {
  Rig rig({.sges = 2});
  const Link link = rig.link();
  const Entry entry = rig.inbox.take(64);
  const ibv_sge list[] = {entry.sge, {.addr = 8, .length = 64, .lkey = ~entry.sge.lkey}};
  ASSERT_EQ(try_post_recv(rig.srq.get(), entry.id, list), 0);
  rig.receive(entry, rig.send(link, 64));
}

TEST(SrqEntries, PostedLateServeAWaitingReliableSender) {
  for (const size_t members : {1, 3}) {
    Rig rig;
    const auto links = rig.links(members, IBV_QPT_RC, kPatientSender);
    rig.exchange(links[0]);
    std::vector<Message> messages(5);
    for (Message& message : messages) message = rig.start_send(links[0], 100);
    rig.expect_quiet();
    for (const Message& message : messages) rig.receive(rig.post(100), message);
  }
}

TEST(SrqEntries, MissingFailASenderWithFewRetries) {
  Rig rig;
  const Link link = rig.link(IBV_QPT_RC, LinkSpec{.rnr_retry = 2});
  for (const Entry& entry : rig.post_many(3, 100)) rig.receive(entry, rig.send(link, 100));
  rig.start_send(link, 100);
  EXPECT_EQ(rig.sender_status(), IBV_WC_RNR_RETRY_EXC_ERR);
  EXPECT_EQ(state_of(link.member.get()), IBV_QPS_RTS);
}

TEST(SrqEntries, PostedLateMissAnUnreliableMessage) {
  Rig rig;
  const auto links = rig.links(2, IBV_QPT_UC);
  rig.exchange(links[0]);
  rig.send(links[0], 10);
  // When the write behind it has landed, the message has arrived too.
  const Entry flag = rig.inbox.take(8);
  const Message write = rig.send(links[0], 8,
                                 {.opcode = IBV_WR_RDMA_WRITE,
                                  .remote_address = flag.sge.addr,
                                  .rkey = rig.inbox.buffer().rkey()});
  for (Deadline deadline; !is_payload(flag.bytes, write.seed);) deadline.pause("the write");
  rig.exchange(links[0]);
}

}  // namespace
}  // namespace verbshim::test
