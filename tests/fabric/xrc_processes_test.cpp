// What only separate processes can show of XRC: exits, kills, users. This one opens no device.

#include <grp.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <array>
#include <deque>

#include "tests/fabric/processes.h"
#include "tests/fabric/xrc_endpoint.h"

namespace verbshim::test {
namespace {

constexpr uid_t kNobody = 65534;

void become(uid_t user) {
  check(setgroups(0, nullptr), "setgroups");
  check(setgid(user), "setgid");
  check(setuid(user), "setuid");
}

// How the two ends of an XRC connection find each other, for shared memory.
struct Ends {
  [[nodiscard]] Qp accept(ibv_xrcd* domain) {
    Qp qp = make_receiver(domain);
    connect(qp.get(), sender.get());
    receiver.publish(address_of(qp.get()));
    return qp;
  }

  void join(ibv_qp* qp) {
    sender.publish(address_of(qp));
    connect(qp, receiver.get());
  }

  Notice<Address> sender;
  Notice<Address> receiver;
};

class XrcProcesses : public testing::Test {
 protected:
  static constexpr unsigned kTargets = 8;

  struct Board : Ends {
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
    const Qp receiver = board_->accept(domain.get());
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
    board_->join(sender.qp());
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

// Two streams into one domain, each from a send queue pair of its own.
class XrcKills : public testing::Test {
 protected:
  static constexpr uint32_t kDepth = 4;

  struct Stream : Ends {
    Notice<uint32_t> srq_number;
    Milestone arrived;
  };

  static Qp accept(ibv_xrcd* domain, const XrcTarget& target, Stream& stream) {
    Qp receiver = stream.accept(domain);
    stream.srq_number.publish(target.number());
    return receiver;
  }

  // Returns the number of the stream's SRQ.
  static uint32_t join(const XrcSender& sender, Stream& stream) {
    stream.join(sender.qp());
    return stream.srq_number.get();
  }

  // Keeps the send queue full. Returns the first error, or success after `count` messages.
  static ibv_wc_status send(Stream& stream, uint64_t count, size_t length) {
    const Node node(Site::near);
    XrcSender sender(node, {.depth = kDepth});
    const uint32_t srq_number = join(sender, stream);
    for (uint64_t posted = 0, done = 0; done != count; ++done) {
      for (; posted != count && posted != done + kDepth; ++posted) {
        sender.send(srq_number, posted, length);
      }
      const ibv_wc_status status = sender.outbox().outcome(done);
      if (status != IBV_WC_SUCCESS) return status;
    }
    return IBV_WC_SUCCESS;
  }

  static void send_all(Stream& stream, uint64_t count, size_t length) {
    require_equal("the status", send(stream, count, length), IBV_WC_SUCCESS);
  }

  DomainFile file_;
  Shared<Stream> doomed_;
  Shared<Stream> spared_;
  Shared<Milestone> killed_;
};

TEST_F(XrcKills, KillingTheOwnerOfAnSrqFailsOnlyItsSender) {
  constexpr uint64_t kMessages = 8 * kDepth;
  const auto receive = [&](Stream& stream, uint64_t count) {
    const Node node(Site::far);
    const Domain domain = shared_domain(node, file_);
    XrcTarget target(node, domain.get(), {.depth = kDepth});
    const Qp receiver = accept(domain.get(), target, stream);
    for (uint64_t id = 0; id != count; ++id) {
      if (id == count / 2) killed_->await();
      target.expect(id, kLong);
      stream.arrived.reach();
    }
  };
  Child victim([&] { receive(*doomed_, UINT64_MAX); });
  Child bereft([&] {
    require_equal("the status", send(*doomed_, UINT64_MAX, kLong), IBV_WC_REM_INV_REQ_ERR);
  });
  Child receiver([&] { receive(*spared_, kMessages); });
  Child sender([&] { send_all(*spared_, kMessages, kLong); });
  spared_->arrived.await(kMessages / 2);
  doomed_->arrived.await(2 * kDepth);
  victim.kill();
  killed_->reach();
  EXPECT_TRUE(bereft.succeeds());
  EXPECT_TRUE(sender.succeeds());
  EXPECT_TRUE(receiver.succeeds());
}

// The two are frozen in turn, so that buffers are granted to offers whose payloads never follow.
TEST_F(XrcKills, ASenderKilledInsideAMessageTakesNoneOfTheSrqsBuffers) {
  const Shared<Milestone> step;
  Child receiver([&] {
    const Node node(Site::far);
    const Domain domain = shared_domain(node, file_);
    XrcTarget target(node, domain.get(), {.depth = kDepth});
    const Qp first = accept(domain.get(), target, *doomed_);
    target.expect(0, kLong);
    step->reach();
    step->await(5);
    require_equal("silence", stays_empty(target.inbox().cq()) ? 1 : 0, 1);
    step->reach();
    const Qp second = accept(domain.get(), target, *spared_);
    for (uint64_t id = 0; id != kDepth; ++id) {
      target.inbox().verify(next_completion(target.inbox().cq()), id, kShort);
    }
  });
  Child victim([&] {
    const Node node(Site::near);
    XrcSender sender(node);
    const uint32_t srq_number = join(sender, *doomed_);
    sender.send(srq_number, 0, kLong);
    sender.outbox().confirm(0);
    step->reach();
    step->await(3);
    for (uint64_t id = 1; id <= kDepth; ++id) sender.send(srq_number, id, kLong);
    require_equal("silence", stays_empty(sender.outbox().cq()) ? 1 : 0, 1);
    step->reach();
    sleep_until_killed();
  });
  step->await(2);
  receiver.freeze();
  step->reach();
  step->await(4);
  victim.freeze();
  receiver.thaw();
  step->reach();
  step->await(6);
  victim.kill();
  Child sender([&] { send_all(*spared_, kDepth, kShort); });
  EXPECT_TRUE(sender.succeeds());
  EXPECT_TRUE(receiver.succeeds());
}

}  // namespace
}  // namespace verbshim::test
