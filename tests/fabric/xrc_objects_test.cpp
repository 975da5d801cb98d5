// XRC domains, SRQs and queue pairs: who shares what, states, and lifetimes.

#include <gtest/gtest.h>
#include <sys/stat.h>
#include <unistd.h>

#include <deque>
#include <set>

#include "tests/fabric/xrc_endpoint.h"

namespace verbshim::test {
namespace {

class XrcObjects : public testing::Test {
 protected:
  // The errno of a failure, or 0.
  template <class Object>
  static int error_of(const Object& object) {
    return object ? 0 : errno;
  }

  static int try_modify(ibv_qp* qp, ibv_qp_state state, int mask) {
    ibv_qp_attr attr{};
    attr.qp_state = state;
    attr.port_num = kPort;
    return ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask);
  }

  DomainFile file_{0400};
  Node node_{Site::near};
  Node neighbour_{Site::near};
};

TEST_F(XrcObjects, TheDeviceReportsXrcUnlessItIsOff) {
  EXPECT_TRUE(node_.attributes().device_cap_flags & IBV_DEVICE_XRC);
  const Node without(Site::near, {{"VERBSHIM_XRC", "off"}});
  EXPECT_FALSE(without.attributes().device_cap_flags & IBV_DEVICE_XRC);
  EXPECT_EQ(error_of(try_open_domain(without, -1, O_CREAT)), EOPNOTSUPP);
}

TEST_F(XrcObjects, OpenFlagsFollowTheKernelsRules) {
  EXPECT_EQ(error_of(try_open_domain(node_, file_.path(), 0)), EAGAIN);
  {
    const Domain created = try_open_domain(node_, file_.path(), O_CREAT | O_EXCL);
    ASSERT_TRUE(created);
    for (const Node* opener : {&node_, &neighbour_}) {
      EXPECT_EQ(error_of(try_open_domain(*opener, file_.path(), O_CREAT | O_EXCL)), EINVAL);
      EXPECT_EQ(error_of(try_open_domain(*opener, file_.path(), O_CREAT)), 0);
      EXPECT_EQ(error_of(try_open_domain(*opener, file_.path(), 0)), 0);
    }
  }
  EXPECT_EQ(error_of(try_open_domain(node_, file_.path(), 0)), EAGAIN);
  EXPECT_EQ(error_of(try_open_domain(neighbour_, file_.path(), O_CREAT | O_EXCL)), 0);
  EXPECT_EQ(error_of(try_open_domain(node_, 9999, O_CREAT)), EBADF);
}

TEST_F(XrcObjects, AFileNamesADomainOnEachDevice) {
  const Domain here = shared_domain(node_, file_);
  const Node far(Site::far);
  EXPECT_EQ(error_of(try_open_domain(far, file_.path(), 0)), EAGAIN);
}

TEST_F(XrcObjects, TheInodeNamesTheDomainAndItsFileStaysEmpty) {
  const Domain domain = shared_domain(node_, file_);
  const Qp receiver = make_receiver(domain.get());
  const DomainFile alias;
  ASSERT_EQ(unlink(alias.path().c_str()), 0);
  ASSERT_EQ(link(file_.path().c_str(), alias.path().c_str()), 0);
  const Domain same = shared_domain(neighbour_, alias);
  EXPECT_TRUE(try_open_receiver(same.get(), receiver->qp_num));

  const DomainFile other_file;
  const Domain other = shared_domain(neighbour_, other_file);
  EXPECT_EQ(error_of(try_open_receiver(other.get(), receiver->qp_num)), EINVAL);
  struct stat status {};
  ASSERT_EQ(stat(file_.path().c_str(), &status), 0);
  EXPECT_EQ(status.st_size, 0);
}

TEST_F(XrcObjects, AWriteOnlyDescriptorWillDo) {
  const DomainFile writable;
  const int fd = open(writable.path().c_str(), O_WRONLY | O_CLOEXEC);
  const Domain domain = try_open_domain(node_, fd, O_CREAT);
  close(fd);
  ASSERT_TRUE(domain);
  EXPECT_TRUE(try_open_domain(neighbour_, writable.path(), 0));
}

TEST_F(XrcObjects, PrivateDomainsAreDistinct) {
  const Domain one = private_domain(node_);
  const Domain other = private_domain(node_);
  const Qp receiver = make_receiver(one.get());
  EXPECT_TRUE(try_open_receiver(one.get(), receiver->qp_num));
  EXPECT_EQ(error_of(try_open_receiver(other.get(), receiver->qp_num)), EINVAL);
}

TEST_F(XrcObjects, NumbersAreUniqueAcrossDomainsAndRealQueuePairs) {
  const Cq cq = node_.make_cq();
  std::deque<Domain> domains;
  std::deque<XrcTarget> targets;
  std::deque<Qp> queue_pairs;
  std::set<uint32_t> srq_numbers;
  std::set<uint32_t> qp_numbers;
  for (int i = 0; i != 8; ++i) {
    const Node& node = i % 2 == 0 ? node_ : neighbour_;
    domains.push_back(i < 4 ? shared_domain(node, file_) : private_domain(node));
    targets.emplace_back(node, domains.back().get(), MailboxSpec{.capacity = kShort});
    srq_numbers.insert(targets.back().number());
    queue_pairs.push_back(make_receiver(domains.back().get()));
    queue_pairs.push_back(make_qp(node_.pd(), {.send_cq = cq.get()}));
    queue_pairs.push_back(
        make_qp(node_.pd(), {.type = IBV_QPT_XRC_SEND, .send_cq = cq.get(), .recv_depth = 0}));
  }
  for (const Qp& qp : queue_pairs) qp_numbers.insert(qp->qp_num);
  EXPECT_EQ(srq_numbers.size(), targets.size());
  EXPECT_EQ(qp_numbers.size(), queue_pairs.size());
  EXPECT_LT(*srq_numbers.rbegin(), 1U << 24);
  EXPECT_LT(*qp_numbers.rbegin(), 1U << 24);
}

TEST_F(XrcObjects, WhatIsInUseCannotBeDestroyed) {
  const Domain domain = shared_domain(node_, file_);
  {
    XrcTarget target(node_, domain.get());
    ASSERT_EQ(ibv_close_xrcd(domain.get()), EBUSY);
    ASSERT_EQ(ibv_destroy_cq(target.inbox().cq()), EBUSY);
    ASSERT_EQ(ibv_dealloc_pd(target.pd()), EBUSY);
  }
  const Qp receiver = make_receiver(domain.get());
  ASSERT_EQ(ibv_close_xrcd(domain.get()), EBUSY);
}

TEST_F(XrcObjects, BothKindsOfQueuePairFollowTheirStateMachines) {
  constexpr int kInitMask = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
  const Domain domain = private_domain(node_);
  const Qp receiver = make_receiver(domain.get());
  const XrcSender sender(neighbour_);
  for (ibv_qp* qp : {receiver.get(), sender.qp()}) {
    SCOPED_TRACE(qp->qp_type);
    EXPECT_EQ(state_of(qp), IBV_QPS_RESET);
    EXPECT_EQ(try_modify(qp, IBV_QPS_RTS, 0), EINVAL);
    EXPECT_EQ(try_modify(qp, IBV_QPS_INIT, kInitMask & ~IBV_QP_PORT), EINVAL);
    EXPECT_EQ(try_modify(qp, IBV_QPS_INIT, kInitMask | IBV_QP_QKEY), EINVAL);
    EXPECT_EQ(try_modify(qp, IBV_QPS_INIT, kInitMask), 0);
    EXPECT_EQ(try_modify(qp, IBV_QPS_RTR, IBV_QP_DEST_QPN), EINVAL);
    EXPECT_EQ(state_of(qp), IBV_QPS_INIT);
    EXPECT_EQ(try_post_xrc(qp, {}, {}, 1), EINVAL);

    to_ready(qp, {node_.gid(gid_index()), 0x1234}, {.gid_index = gid_index()});
    ibv_qp_attr attr{};
    ibv_qp_init_attr init{};
    ASSERT_EQ(ibv_query_qp(qp, &attr, IBV_QP_STATE | IBV_QP_DEST_QPN | IBV_QP_PATH_MTU, &init), 0);
    EXPECT_EQ(attr.qp_state, qp == sender.qp() ? IBV_QPS_RTS : IBV_QPS_RTR);
    EXPECT_EQ(attr.dest_qp_num, 0x1234U);
    EXPECT_EQ(attr.path_mtu, LinkSpec{}.mtu);
    EXPECT_EQ(init.qp_type, qp->qp_type);
    EXPECT_NE(try_post_recv(qp, 0, {}), 0);
  }
  EXPECT_EQ(try_modify(receiver.get(), IBV_QPS_RTS, IBV_QP_TIMEOUT | IBV_QP_SQ_PSN), 0);
  EXPECT_NE(try_post_xrc(receiver.get(), {}, {}, 1), 0);
  for (ibv_qp* qp : {receiver.get(), sender.qp()}) {
    set_state(qp, IBV_QPS_ERR);
    EXPECT_EQ(try_modify(qp, IBV_QPS_INIT, kInitMask), EINVAL);
    set_state(qp, IBV_QPS_RESET);
    EXPECT_EQ(state_of(qp), IBV_QPS_RESET);
  }
}

TEST_F(XrcObjects, AReceiveQueuePairLivesUntilItsLastHandleGoes) {
  const Domain domain = shared_domain(node_, file_);
  const Domain same = shared_domain(neighbour_, file_);
  Qp created = make_receiver(domain.get());
  const uint32_t number = created->qp_num;
  Qp opened = open_receiver(same.get(), number);
  EXPECT_EQ(opened->qp_num, number);
  EXPECT_EQ(opened->qp_type, IBV_QPT_XRC_RECV);
  to_init(opened.get());
  EXPECT_EQ(state_of(created.get()), IBV_QPS_INIT);

  created.reset();
  Qp reopened = open_receiver(domain.get(), number);
  opened.reset();
  EXPECT_EQ(state_of(reopened.get()), IBV_QPS_INIT);
  reopened.reset();
  EXPECT_EQ(error_of(try_open_receiver(same.get(), number)), EINVAL);
}

TEST_F(XrcObjects, EveryHandleHearsThatAFailedReceiveQueuePairIsDrained) {
  const Domain domain = shared_domain(node_, file_);
  const Domain same = shared_domain(neighbour_, file_);
  const Qp created = make_receiver(domain.get());
  const Qp opened = open_receiver(same.get(), created->qp_num);
  connect(created.get(), {node_.gid(gid_index()), 0x1234}, {.gid_index = gid_index()});
  set_state(created.get(), IBV_QPS_ERR);
  for (ibv_qp* handle : {created.get(), opened.get()}) {
    const ibv_async_event event = next_async_event(handle->context);
    EXPECT_EQ(event.event_type, IBV_EVENT_QP_LAST_WQE_REACHED);
    EXPECT_EQ(event.element.qp, handle);
  }
}

}  // namespace
}  // namespace verbshim::test
