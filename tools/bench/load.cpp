#include "tools/bench/load.h"

#include "tools/verbs/traffic.h"

namespace verbshim::tools {
namespace {

constexpr uint32_t kAnswerBytes = 64;
constexpr uint32_t kLastBytes = 1;  // A message of this length ends the load.

// As in perftest, all sends share one buffer and all receives another.
class LoadRunner {
 public:
  LoadRunner(TestBed& bed, const Workbench& bench, const Path& path, const Load& load)
      : bed_(bed),
        bench_(bench),
        path_(path),
        load_(load),
        slot_bytes_(path.header_bytes() + std::max(load.bytes, kAnswerBytes)),
        memory_(2 * slot_bytes_),
        region_(own(
            ibv_reg_mr(bench.pd.get(), memory_.data(), memory_.size(), int{IBV_ACCESS_LOCAL_WRITE}),
            ibv_dereg_mr, "ibv_reg_mr")) {
    for (uint32_t i = 0; i < load.queue_depth(); ++i) post_receive();
  }

  void serve() {
    for (uint64_t count = 1;; ++count) {
      const uint32_t bytes = receive();
      if (bytes == kLastBytes) return;
      if (bytes != load_.bytes) throw std::runtime_error("a message has the wrong length");
      if (count % load_.batch == 0) send(kAnswerBytes);
    }
  }

  double measure(std::chrono::milliseconds duration) {
    const auto start = Timer::now();
    uint64_t sent = 0;
    uint64_t answered = 0;
    do {
      for (uint32_t i = 0; i < load_.batch; ++i) send(load_.bytes);
      if (++sent - answered == load_.batches_in_flight) {
        receive();
        ++answered;
      }
    } while (Timer::now() < start + duration);
    for (; answered < sent; ++answered) receive();
    return static_cast<double>(sent * load_.batch) /
           std::chrono::duration<double>(Timer::now() - start).count();
  }

  void send(uint32_t bytes) {
    spin([&] { return unfinished_sends_ < load_.queue_depth() || reap_sends(); });
    path_.post_send({reinterpret_cast<uintptr_t>(memory_.data()), bytes, region_->lkey});
    ++unfinished_sends_;
  }

  void drain() {
    while (unfinished_sends_ != 0) spin([&] { return reap_sends(); });
  }

 private:
  using Timer = std::chrono::steady_clock;

  void post_receive() {
    path_.post_receive(
        {reinterpret_cast<uintptr_t>(&memory_[slot_bytes_]), slot_bytes_, region_->lkey}, 0);
  }

  // Returns the message's length.
  uint32_t receive() {
    ibv_wc completion{};
    spin([&] {
      if (take(bench_.receive_cq.get(), {&completion, 1}, "a receive") != 0) return true;
      if (unfinished_sends_ != 0) reap_sends();
      return false;
    });
    post_receive();
    return completion.byte_len - path_.header_bytes();
  }

  bool reap_sends() {
    const uint32_t count = take(bench_.send_cq.get(), send_completions_, "a send");
    unfinished_sends_ -= count;
    return count != 0;
  }

  static uint32_t take(ibv_cq* cq, std::span<ibv_wc> completions, const char* what) {
    const int count = ibv_poll_cq(cq, static_cast<int>(completions.size()), completions.data());
    if (count < 0) throw std::runtime_error("polling failed");
    for (const ibv_wc& completion : completions.first(count)) expect_success(completion, what);
    return count;
  }

  // The child's time limit ends a wait on a silent peer.
  template <class Done>
  void spin(Done done) {
    constexpr uint32_t kPollsBetweenLooks = 1 << 16;
    for (uint32_t polls = 1; !done(); ++polls) {
      if (polls % kPollsBetweenLooks == 0) bed_.check_other_end();
    }
  }

  TestBed& bed_;
  const Workbench& bench_;
  const Path path_;
  const Load load_;
  const uint32_t slot_bytes_;
  std::vector<uint8_t> memory_;
  Owned<ibv_mr> region_;
  uint32_t unfinished_sends_ = 0;
  std::array<ibv_wc, 16> send_completions_{};
};

}  // namespace

double run_load(TestBed& bed, const Workbench& bench, const Path& path, const Load& load,
                std::chrono::milliseconds duration) {
  LoadRunner runner(bed, bench, path, load);
  bed.wait_for_other_end();
  double rate = 0;
  if (bed.is_server) {
    runner.serve();
  } else {
    runner.measure(duration / 2);
    rate = runner.measure(duration);
    runner.send(kLastBytes);
  }
  runner.drain();
  bed.wait_for_other_end();
  return rate;
}

}  // namespace verbshim::tools
