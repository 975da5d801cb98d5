// Preloaded, this breaks the process's RC connections beneath the provider and the plugin: at
// random moments it moves one that has reached RTS to the error state, and says so on stderr.
// $KILL_EVERY_MS is the mean time between those moments.

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <rdma/ib_user_verbs.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <thread>

// libibverbs' interface to providers, whose header is not installed.
#pragma GCC visibility push(default)
extern "C" int ibv_cmd_modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int mask, void* command,
                                 size_t size);
extern "C" int ibv_cmd_destroy_qp(ibv_qp* qp);
#pragma GCC visibility pop

namespace {

template <class Function>
Function* original(Function* /*replacement*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

class Killer {
 public:
  // Never destroyed, because its thread runs until the process ends.
  static Killer& instance() {
    static auto* const killer = new Killer;
    return *killer;
  }

  void watch(ibv_qp* qp) {
    const std::lock_guard lock(mutex_);
    connected_.insert(qp);
  }

  void forget(ibv_qp* qp) {
    const std::lock_guard lock(mutex_);
    connected_.erase(qp);
  }

 private:
  Killer() { std::thread(&Killer::run, this).detach(); }

  [[noreturn]] void run() {
    const char* setting = std::getenv("KILL_EVERY_MS");
    const unsigned long mean_ms = setting != nullptr ? std::stoul(setting) : 1000;
    for (std::minstd_rand random(getpid());;) {
      std::this_thread::sleep_for(std::chrono::milliseconds(random() % (2 * mean_ms + 1)));
      kill_one(random());
    }
  }

  void kill_one(size_t choice) {
    const std::lock_guard lock(mutex_);
    if (connected_.empty()) return;
    const auto victim =
        std::next(connected_.begin(), static_cast<long>(choice % connected_.size()));
    ibv_qp_attr attr{};
    attr.qp_state = IBV_QPS_ERR;
    std::array<uint64_t, (sizeof(ib_uverbs_cmd_hdr) + sizeof(ib_uverbs_modify_qp)) / 8> command{};
    if (original(ibv_cmd_modify_qp, "ibv_cmd_modify_qp")(*victim, &attr, IBV_QP_STATE,
                                                         command.data(), sizeof command) == 0) {
      std::fprintf(stderr, "killed queue pair %u\n", (*victim)->qp_num);
    }
    connected_.erase(victim);
  }

  std::mutex mutex_;  // Guards connected_, and keeps its members from being destroyed.
  std::set<ibv_qp*> connected_;
};

}  // namespace

int ibv_cmd_modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int mask, void* command, size_t size) {
  const int result = original(ibv_cmd_modify_qp, __func__)(qp, attr, mask, command, size);
  if (result != 0 || qp->qp_type != IBV_QPT_RC || (mask & IBV_QP_STATE) == 0) return result;
  if (attr->qp_state == IBV_QPS_RTS) {
    Killer::instance().watch(qp);
  } else {
    Killer::instance().forget(qp);
  }
  return 0;
}

int ibv_cmd_destroy_qp(ibv_qp* qp) {
  Killer::instance().forget(qp);
  return original(ibv_cmd_destroy_qp, __func__)(qp);
}
