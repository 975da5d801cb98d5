// What only separate processes can show: exits, kills, users. This process opens no device itself.

#include <grp.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <deque>

#include "tests/fabric/processes.h"
#include "tests/fabric/rd_endpoint.h"
#include "tests/fabric/xrc_endpoint.h"

namespace verbshim::test {
namespace {

constexpr uid_t kNobody = 65534;

size_t length_of(uint64_t id) { return id % 7 == 5 ? kLong : kShort + id; }

void become(uid_t user) {
  check(setgroups(0, nullptr), "setgroups");
  check(setgid(user), "setgid");
  check(setuid(user), "setuid");
}

class RdProcesses : public testing::Test {
 protected:
  struct Board {
    Notice<Address> first;
    Notice<Address> second;
    Milestone step;
  };

  // A receiver that checks `count` messages and exits with everything still open.
  static void receive_and_exit(Notice<Address>& notice, uint64_t first, uint64_t count) {
    const Node node(Site::far);
    RdEndpoint receiver(node);
    notice.publish(receiver.address());
    for (uint64_t id = first; id != first + count; ++id) receiver.expect(id, length_of(id));
    std::exit(EXIT_SUCCESS);
  }

  Shared<Board> board_;
};

TEST_F(RdProcesses, MessagesSurviveASenderThatExitsAtOnce) {
  Child receiver([&] { receive_and_exit(board_->first, 0, 12); });
  Child sender([&] {
    const Node node(Site::near);
    RdEndpoint endpoint(node);
    for (uint64_t id = 0; id != 12; ++id) endpoint.send(board_->first.get(), id, length_of(id));
    std::exit(EXIT_SUCCESS);
  });
  EXPECT_TRUE(sender.succeeds());
  EXPECT_TRUE(receiver.succeeds());
}

TEST_F(RdProcesses, AFrozenPeerDelaysNoOtherAndTimesOut) {
  Child frozen([&] { receive_and_exit(board_->first, 0, 1); });
  static_cast<void>(board_->first.get());
  frozen.freeze();
  Child lively([&] { receive_and_exit(board_->second, 1, 8); });
  Child sender([&] {
    const Node node(Site::near, {{"VERBSHIM_RD_TIMEOUT", "5s"}});
    RdEndpoint endpoint(node);
    const Address second = board_->second.get();
    endpoint.send(board_->first.get(), 0, kShort);
    for (uint64_t id = 1; id != 9; ++id) endpoint.send(second, id, length_of(id));
    require_equal("the status", endpoint.outbox().outcome(0), IBV_WC_RETRY_EXC_ERR);
    // The lively peer has exited by now, so these were acknowledged before the time-out.
    endpoint.outbox().confirm(1, 8);
  });
  EXPECT_TRUE(lively.succeeds());
  EXPECT_TRUE(sender.succeeds());
}

TEST_F(RdProcesses, AForkedChildThatExitsLeavesItsParentsConnectionsAlone) {
  Child receiver([&] { receive_and_exit(board_->first, 0, 8); });
  Child sender([&] {
    const Node node(Site::near);
    RdEndpoint endpoint(node);
    for (uint64_t id = 0; id != 8; ++id) {
      endpoint.send(board_->first.get(), id, length_of(id));
      if (id % 4 == 1) require_equal("the child's success", Child([] {}).succeeds() ? 1 : 0, 1);
      endpoint.outbox().confirm(id);
    }
  });
  EXPECT_TRUE(sender.succeeds());
  EXPECT_TRUE(receiver.succeeds());
}

// For devices that give a number out again soon.
using RdReusedNumber = RdProcesses;

TEST_F(RdReusedNumber, NoStaleMessageReachesARestartedProcess) {
  Child sender([&] {
    const Node node(Site::near);
    RdEndpoint endpoint(node);
    board_->step.reach();
    const Address peer = board_->first.get();
    endpoint.send(peer, 0, length_of(0));
    endpoint.outbox().confirm(0);
    board_->step.await(3);
    endpoint.send(peer, 1, kShort);
    board_->step.reach();
    require_equal("the new owner's number", board_->second.get().qpn, peer.qpn);
    require_equal("the status", endpoint.outbox().outcome(1), IBV_WC_RETRY_EXC_ERR);
    endpoint.send(peer, 2, length_of(2));
    endpoint.outbox().confirm(2);
  });
  board_->step.await(1);
  Child old_owner([&] {
    const Node node(Site::far);
    RdEndpoint receiver(node);
    board_->first.publish(receiver.address());
    receiver.expect(0, length_of(0));
    sleep_ms(200);
    board_->step.reach();
    sleep_until_killed();
  });
  board_->step.await(2);
  old_owner.freeze();
  board_->step.reach();
  board_->step.await(4);
  sender.freeze();
  old_owner.kill();
  Child new_owner([&] { receive_and_exit(board_->second, 2, 1); });
  static_cast<void>(board_->second.get());
  sender.thaw();
  EXPECT_TRUE(sender.succeeds());
  EXPECT_TRUE(new_owner.succeeds());
}

class XrcProcesses : public testing::Test {
 protected:
  static constexpr unsigned kTargets = 8;

  struct Board {
    Notice<Address> sender;
    Notice<Address> receiver;
    std::array<Notice<uint32_t>, kTargets> srq_numbers;
    Milestone opened;
    Milestone rounds;  // Of kTargets messages that the sender knows to have arrived.
    Milestone halfway;
    Milestone resumed;
  };

  // Creates the receive queue pair, and lets go of it when the sender is halfway.
  void create_receiver() const {
    const Node node(Site::far);
    const Domain domain = shared_domain(node, file_);
    const Qp receiver = make_receiver(domain.get());
    connect(receiver.get(), board_->sender.get());
    board_->receiver.publish(address_of(receiver.get()));
    board_->halfway.await();
  }

  // Takes every `targets`th message.
  void serve_srq(unsigned index, unsigned targets, uint64_t messages) const {
    const uint32_t receiver_number = board_->receiver.get().qpn;
    const Node node(Site::far);
    const Domain domain = shared_domain(node, file_);
    const Qp receiver = open_receiver(domain.get(), receiver_number);
    XrcTarget target(node, domain.get());
    board_->srq_numbers.at(index).publish(target.number());
    for (uint64_t id = index; id < messages; id += targets) {
      board_->rounds.await(id / kTargets + 1);
      require_equal("qp_num", target.expect(id, length_of(id)).qp_num, receiver_number);
    }
  }

  void send_in_turn(unsigned targets, uint64_t messages) const {
    const Node node(Site::near);
    XrcSender sender(node);
    board_->sender.publish(address_of(sender.qp()));
    connect(sender.qp(), board_->receiver.get());
    for (unsigned i = 0; i != targets; ++i) static_cast<void>(board_->srq_numbers.at(i).get());
    for (uint64_t id = 0; id != messages; ++id) {
      if (id == messages / 2) {
        board_->halfway.reach();
        board_->resumed.await();
      }
      sender.send(board_->srq_numbers.at(id % targets).get(), id, length_of(id));
      if (id % kTargets != kTargets - 1) continue;
      sender.outbox().confirm(id + 1 - kTargets, kTargets);
      board_->rounds.reach();
    }
  }

  // The errno with which a new process fails to open the domain, or 0.
  [[nodiscard]] int error_opening_domain(int flags, uid_t user = 0) const {
    const Shared<int> error;
    Child opener([&] {
      become(user);
      const Node node(Site::far);
      *error = try_open_domain(node, file_.path(), flags) ? 0 : errno;
    });
    return opener.succeeds() ? *error : -1;
  }

  DomainFile file_{0444};
  Shared<Board> board_;
};

TEST_F(XrcProcesses, OneSenderReachesEightProcessesAlsoAfterTheCreatorExits) {
  constexpr uint64_t kMessages = 14 * kTargets;
  Child sender([&] { send_in_turn(kTargets, kMessages); });
  Child creator([&] { create_receiver(); });
  std::deque<Child> targets;
  for (unsigned i = 0; i != kTargets; ++i) {
    targets.emplace_back([&] { serve_srq(i, kTargets, kMessages); });
  }
  ASSERT_TRUE(creator.succeeds());
  board_->resumed.reach();
  EXPECT_TRUE(sender.succeeds());
  for (Child& target : targets) EXPECT_TRUE(target.succeeds());
  EXPECT_EQ(error_opening_domain(0), EAGAIN);
}

TEST_F(XrcProcesses, UsersWhoCanReadTheFileShareTheDomainAlsoAfterTheCreatorIsKilled) {
  constexpr uint64_t kMessages = 4 * kTargets;
  Child sender([&] { send_in_turn(2, kMessages); });
  Child creator([&] {
    create_receiver();
    sleep_until_killed();
  });
  std::deque<Child> targets;
  for (unsigned i = 0; i != 2; ++i) {
    targets.emplace_back([&] {
      become(kNobody - i);
      serve_srq(i, 2, kMessages);
    });
  }
  board_->halfway.await();
  creator.kill();
  board_->resumed.reach();
  EXPECT_TRUE(sender.succeeds());
  for (Child& target : targets) EXPECT_TRUE(target.succeeds());
}

TEST_F(XrcProcesses, AUserWhoCannotOpenTheFileCannotJoin) {
  const DomainFile secret(0600);
  const Child owner([&] {
    const Node node(Site::far);
    const Domain domain = shared_domain(node, secret);
    const Qp receiver = make_receiver(domain.get());
    board_->receiver.publish(address_of(receiver.get()));
    sleep_until_killed();
  });
  Child outsider([&] {
    const uint32_t number = board_->receiver.get().qpn;
    become(kNobody);
    const Node node(Site::far);
    // Anyone may have this kind of descriptor; it names the inode but does not open it.
    const int path_only = open(secret.path().c_str(), O_PATH | O_CLOEXEC);
    require_equal("joining by O_PATH", try_open_domain(node, path_only, O_CREAT) ? 0 : errno,
                  EBADF);
    const Domain own = private_domain(node);
    require_equal("ibv_open_qp", try_open_receiver(own.get(), number) ? 0 : errno, EINVAL);
  });
  EXPECT_TRUE(outsider.succeeds());
}

TEST_F(XrcProcesses, AKilledHolderLetsGoOfItsReceiveQueuePair) {
  Child holder([&] {
    const Node node(Site::far);
    const Domain domain = shared_domain(node, file_);
    const Qp receiver = make_receiver(domain.get());
    board_->receiver.publish(address_of(receiver.get()));
    sleep_until_killed();
  });
  Child member([&] {
    const uint32_t number = board_->receiver.get().qpn;
    const Node node(Site::far);
    const Domain domain = shared_domain(node, file_);
    open_receiver(domain.get(), number);
    board_->halfway.reach();
    board_->resumed.await();
    require_equal("ibv_open_qp", try_open_receiver(domain.get(), number) ? 0 : errno, EINVAL);
  });
  board_->halfway.await();
  holder.kill();
  board_->resumed.reach();
  EXPECT_TRUE(member.succeeds());
}

TEST_F(XrcProcesses, ExactlyOneOfManyCreatesExclusively) {
  constexpr unsigned kRivals = 4;
  const Shared<std::atomic<unsigned>> created;
  std::deque<Child> rivals;
  for (unsigned i = 0; i != kRivals; ++i) {
    rivals.emplace_back([&] {
      const Node node(Site::far);
      board_->opened.reach();
      board_->opened.await(kRivals);
      const Domain domain = try_open_domain(node, file_.path(), O_CREAT | O_EXCL);
      if (domain) ++*created;
      board_->halfway.reach();
      board_->halfway.await(kRivals);
    });
  }
  for (Child& rival : rivals) EXPECT_TRUE(rival.succeeds());
  EXPECT_EQ(*created, 1U);
}

TEST_F(XrcProcesses, AProcessKilledAtAnyMomentBlocksNoOtherAndLeavesNothing) {
  const Shared<std::array<std::atomic<unsigned>, 2>> rounds;
  const auto churn = [&](std::atomic<unsigned>& count) {
    const Node node(Site::far);
    for (;; ++count) {
      const Domain domain = shared_domain(node, file_);
      const Qp receiver = make_receiver(domain.get());
      const Qp again = open_receiver(domain.get(), receiver->qp_num);
      to_init(again.get());
      const XrcTarget target(node, domain.get(), {.depth = 1, .capacity = kShort});
    }
  };
  const auto await_progress = [](const std::atomic<unsigned>& count) {
    const unsigned before = count;
    for (Deadline deadline; count == before; deadline.pause("a round")) sleep_ms(1);
  };

  Child survivor([&] { churn(rounds->at(0)); });
  for (int round = 0; round != 6; ++round) {
    Child victim([&] { churn(rounds->at(1)); });
    await_progress(rounds->at(1));
    sleep_ms(round * 11);
    victim.kill();
    await_progress(rounds->at(0));
  }
  survivor.kill();
  EXPECT_EQ(error_opening_domain(0), EAGAIN);
  EXPECT_EQ(error_opening_domain(O_CREAT | O_EXCL, kNobody), 0);
}

}  // namespace
}  // namespace verbshim::test
