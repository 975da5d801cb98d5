// Each device call of a scenario fails in turn. The program must see success or an error, never a
// hang or wrong data, and must be able to release everything.

#include <stdexcept>
#include <system_error>

#include "tests/unit/fixture.h"
#include "tests/unit/swarm.h"

namespace verbshim::test {
namespace {

constexpr uint32_t kLarge = 20'000;  // Too long for a frame.

class FailingCall : public PersonalityTest {
 protected:
  void sweep(void (*scenario)(), void (*inject)(uint64_t) = sim::fail_call) {
    const ScopedEnv quiet("VERBSHIM_LOG", "error");
    int call = 1;
    for (bool injected = true; injected && !HasFailure(); ++call) {
      sim::reset(2, GetParam());
      inject(call);
      const std::string log = log_of([&] { run(scenario); });
      injected = sim::failed_call() != nullptr;
      SCOPED_TRACE("call " + std::to_string(call) + ", " +
                   (injected ? sim::failed_call() : "which was never made") + "; log:\n" + log);
      // A release that fails must not disturb the program at all.
      EXPECT_TRUE((injected && inject == sim::fail_call) || error_.empty()) << error_;
      EXPECT_TRUE(acceptable_) << error_;
      expect_nothing_left();
    }
    EXPECT_GT(call, inject == sim::fail_call ? 20 : 10);
  }

 private:
  void run(void (*scenario)()) {
    error_.clear();
    acceptable_ = true;
    try {
      scenario();
    } catch (const std::system_error& error) {
      error_ = error.what();
      acceptable_ = error.code().value() != ETIMEDOUT;
    } catch (const std::logic_error& wrong_data) {
      error_ = wrong_data.what();
      acceptable_ = false;
    } catch (const std::runtime_error& error) {
      error_ = error.what();
    }
  }

  std::string error_;
  bool acceptable_ = true;
};

INSTANTIATE_TEST_SUITE_P(, FailingCall, testing::Values(sim::plain, sim::erdma),
                         testing::PrintToStringParamName());

using FailingCallWithSrq = FailingCall;
INSTANTIATE_TEST_SUITE_P(, FailingCallWithSrq, testing::Values(sim::with_srq),
                         testing::PrintToStringParamName());

void use_srq() {
  SrqRig rig(4);
  rig.post(2);
  rig.connect();
  rig.connect();
  for (const Connection& connection : rig.connections) {
    check(ibv_req_notify_cq(rig.to.cq.get(), 0), "ibv_req_notify_cq");
    rig.post();
    rig.send(connection);
    next_cq_event(rig.to.channel.get());
    rig.receive();
    for (int i = 0; i < 3; ++i) rig.exchange(connection);
  }
  set_state(rig.connections.front().member.get(), IBV_QPS_ERR);
  next_async_event(rig.to.device.context());
}

void use_rd() {
  Swarm swarm(2, 1, kLarge);
  check(ibv_req_notify_cq(swarm.node(1).cq.get(), 0), "ibv_req_notify_cq");
  for (const uint32_t length : {100U, kLarge, 100U}) {
    swarm.send(0, 1, length);
    swarm.send(1, 0, length);
    swarm.drain();
  }
  next_cq_event(swarm.node(1).channel.get());
}

void use_xrc() {
  const ScopedEnv on_iwarp_too("VERBSHIM_XRC", "always");
  XrcRig rig;
  rig.exchange(0, 100);
  rig.exchange(1, kLarge);
  rig.exchange(0, 100);
}

TEST_P(FailingCall, InSrq) { sweep(use_srq); }
TEST_P(FailingCall, InRd) { sweep(use_rd); }
TEST_P(FailingCallWithSrq, InRd) { sweep(use_rd); }
TEST_P(FailingCall, InXrc) { sweep(use_xrc); }
TEST_P(FailingCall, ThatReleasesInSrq) { sweep(use_srq, sim::fail_release); }
TEST_P(FailingCall, ThatReleasesInRd) { sweep(use_rd, sim::fail_release); }
TEST_P(FailingCall, ThatReleasesInXrc) { sweep(use_xrc, sim::fail_release); }

}  // namespace
}  // namespace verbshim::test
