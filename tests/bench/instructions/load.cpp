// Steady traffic on the simulated device, with callgrind's counting switched on around it.
// Each dump is named "<row> <messages or calls>". The arguments select rows by their beginning.

#include <valgrind/callgrind.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "tests/support/support.h"

namespace verbshim::test {
namespace {

constexpr uint32_t kSize = 64;
constexpr uint32_t kSlot = kSize + kGrhSize;
constexpr uint32_t kDepth = 512;
constexpr int kLargestBatch = 64;
constexpr int kWindows = 3;
constexpr int kPerWindow = 1024;

std::vector<std::string> selected;

bool wanted(const std::string& row) {
  return selected.empty() || std::ranges::any_of(selected, [&](const std::string& start) {
           return row.starts_with(start) || start.starts_with(row);
         });
}

struct Counting {
  Counting() { CALLGRIND_TOGGLE_COLLECT; }
  Counting(const Counting&) = delete;
  Counting& operator=(const Counting&) = delete;
  ~Counting() { CALLGRIND_TOGGLE_COLLECT; }
};

// `step` handles `batch` messages or calls. `warm_up` of them go uncounted first.
void measure(const std::string& row, int batch, int warm_up, const std::function<void()>& step) {
  if (!wanted(row)) return;
  for (int done = 0; done < warm_up; done += batch) step();
  const std::string label = row + " " + std::to_string(kPerWindow);
  CALLGRIND_START_INSTRUMENTATION;
  for (int window = 0; window < kWindows; ++window) {
    CALLGRIND_ZERO_STATS;
    for (int done = 0; done < kPerWindow; done += batch) step();
    CALLGRIND_DUMP_STATS_AT(label.c_str());
  }
  CALLGRIND_STOP_INSTRUMENTATION;
}

int poll_successes(ibv_cq* cq, int most) {
  std::array<ibv_wc, kLargestBatch> done;
  const int count = ibv_poll_cq(cq, most, done.data());
  const auto failed = [](const ibv_wc& wc) { return wc.status != IBV_WC_SUCCESS; };
  if (count < 0 || std::any_of(done.begin(), done.begin() + count, failed)) {
    throw_error(EIO, "ibv_poll_cq");
  }
  return count;
}

void collect(ibv_cq* cq, int count) {
  for (Deadline deadline; (count -= poll_successes(cq, count)) != 0;) deadline.pause("completions");
}

struct Side {
  explicit Side(const char* name) : device(name) {}

  // Receives for one call.
  ibv_recv_wr* chain(int count) {
    for (int i = 0; i < count; ++i) {
      sges[i] = buffer.sge(size_t{next_slot++ % kDepth} * kSlot, kSlot);
      receives[i] = {next_slot, i + 1 < count ? &receives[i + 1] : nullptr, &sges[i], 1};
    }
    return receives.data();
  }
  void post(ibv_srq* srq, int count) { check(ibv_post_srq_recv(srq, chain(count), &bad), "post"); }
  void post(ibv_qp* qp, int count) { check(ibv_post_recv(qp, chain(count), &bad), "post"); }

  Device device;
  Cq cq = device.make_cq(2 * kDepth);
  Buffer buffer{device.pd(), size_t{kDepth} * kSlot};
  uint32_t next_slot = 0;
  std::array<ibv_sge, kLargestBatch> sges{};
  std::array<ibv_recv_wr, kLargestBatch> receives{};
  ibv_recv_wr* bad = nullptr;
};

// Connections from a context that emulates nothing to the members of one SRQ.
struct Fan {
  explicit Fan(int connections) {
    for (uint32_t i = 0; i < kDepth; ++i) to.post(srq.get(), 1);
    for (int i = 0; i < connections; ++i) {
      senders.push_back(make_qp(from.device.pd(), {.send_cq = from.cq.get()}));
      members.push_back(make_qp(to.device.pd(), {.send_cq = to.cq.get(), .srq = srq.get()}));
      connect_pair(senders.back().get(), members.back().get());
    }
  }

  // The connections take turns.
  void transfer(int batch) {
    for (int i = 0; i < batch; ++i) {
      post_send(senders[turn++ % senders.size()].get(), {.sge = from.buffer.sge(0, kSize)});
    }
    {
      const Counting counting;
      collect(to.cq.get(), batch);
      to.post(srq.get(), batch);
    }
    collect(from.cq.get(), batch);
  }

  Side from{"sim0"};
  Side to{"sim1"};
  Srq srq = to.device.make_srq(kDepth);
  std::vector<Qp> senders;
  std::vector<Qp> members;
  size_t turn = 0;
};

void measure_srq(int connections) {
  const std::string suffix = "." + std::to_string(connections);
  if (!wanted("srq.single" + suffix) && !wanted("srq.batch16" + suffix) &&
      !wanted("empty_poll" + suffix)) {
    return;
  }
  Fan fan(connections);
  const int warm_up = 2 * std::max(connections, kPerWindow);
  measure("srq.single" + suffix, 1, warm_up, [&] { fan.transfer(1); });
  measure("srq.batch16" + suffix, 16, warm_up, [&] { fan.transfer(16); });
  measure("empty_poll" + suffix, 1, 16, [&] {
    const Counting counting;
    poll_successes(fan.to.cq.get(), 16);
  });
}

// Each verb of a plain queue pair on its own plain CQ.
void measure_plain(const std::string& prefix, Side& side) {
  const Cq cq = side.device.make_cq();
  const Qp qp = make_qp(side.device.pd(), {.send_cq = cq.get()});
  connect(qp.get(), address_of(qp.get()));
  const std::array<std::pair<const char*, std::function<void()>>, 3> calls{{
      {"post_recv", [&] { side.post(qp.get(), 1); }},
      {"post_send", [&] { post_send(qp.get(), {.sge = side.buffer.sge(0, kSize)}); }},
      {"poll_cq", [&] { collect(cq.get(), 2); }},
  }};
  for (const auto& counted : calls) {
    measure(prefix + counted.first, 1, 16, [&] {
      for (const auto& call : calls) {
        std::optional<Counting> counting;
        if (&call == &counted) counting.emplace();
        call.second();
      }
    });
  }
}

// A plain queue pair that talks to itself by the extended verbs, which the plugin emulates.
void measure_extended() {
  const ScopedEnv cq_ex("VERBSHIM_CQ_EX", "always");
  const ScopedEnv qp_ex("VERBSHIM_QP_EX", "always");
  Side side("sim0");
  ibv_cq_init_attr_ex init{};
  init.cqe = kDepth;
  init.wc_flags = IBV_WC_EX_WITH_BYTE_LEN;
  ibv_cq_ex* cq = check(ibv_create_cq_ex(side.device.context(), &init), "ibv_create_cq_ex");
  const Cq owned_cq(ibv_cq_ex_to_cq(cq));
  const Qp owned_qp = make_qp(
      side.device.pd(),
      {.send_cq = side.cq.get(), .recv_cq = owned_cq.get(), .send_ops = IBV_QP_EX_WITH_SEND});
  connect(owned_qp.get(), address_of(owned_qp.get()));
  ibv_qp_ex* qp = ibv_qp_to_qp_ex(owned_qp.get());

  const auto send = [&](int batch) {
    ibv_wr_start(qp);
    for (int i = 0; i < batch; ++i) {
      qp->wr_flags = IBV_SEND_SIGNALED;
      ibv_wr_send(qp);
      ibv_wr_set_sge(qp, side.buffer.mr()->lkey, side.buffer.address(), kSize);
    }
    check(ibv_wr_complete(qp), "ibv_wr_complete");
  };
  const auto receive = [&](int batch) {
    ibv_poll_cq_attr attr{};
    for (int i = 0; i < batch; ++i) {
      check(i == 0 ? ibv_start_poll(cq, &attr) : ibv_next_poll(cq), "polling");
      if (cq->status != IBV_WC_SUCCESS || ibv_wc_read_byte_len(cq) != kSize)
        throw_error(EIO, "poll");
    }
    ibv_end_poll(cq);
  };
  for (const int batch : {1, 4, 16}) {
    for (const bool counts_sends : {true, false}) {
      const std::string size = batch == 1 ? "single" : "batch" + std::to_string(batch);
      measure((counts_sends ? "qp_ex." : "cq_ex.") + size, batch, 16, [&] {
        side.post(owned_qp.get(), batch);
        std::optional<Counting> counting;
        if (counts_sends) counting.emplace();
        send(batch);
        counts_sends ? counting.reset() : (void)counting.emplace();
        receive(batch);
        counting.reset();
        collect(side.cq.get(), batch);
      });
    }
  }
}

struct RdEnd : Side {
  explicit RdEnd(const char* name) : Side(name) {
    activate_ud(qp.get());
    for (uint32_t i = 0; i < kDepth; ++i) post(qp.get(), 1);
  }

  void aim_at(const RdEnd& peer) {
    ah = device.make_ah(peer.device.gid());
    for (size_t i = 0; i < sends.size(); ++i) {
      sends[i].next = i + 1 < sends.size() ? &sends[i + 1] : nullptr;
      sends[i].sg_list = &payload;
      sends[i].num_sge = 1;
      sends[i].opcode = IBV_WR_SEND;
      sends[i].send_flags = IBV_SEND_SIGNALED;
      sends[i].wr.ud = {ah.get(), peer.qp->qp_num, kQkey};
    }
  }

  void send(int count) {
    ibv_send_wr* bad_send = nullptr;
    check(ibv_post_send(qp.get(), &sends[sends.size() - count], &bad_send), "ibv_post_send");
  }

  Qp qp = make_qp(device.pd(), {.type = IBV_QPT_UD, .send_cq = cq.get(), .recv_depth = kDepth});
  Ah ah;
  ibv_sge payload = buffer.sge(0, kSize);
  std::array<ibv_send_wr, kLargestBatch> sends{};
};

// Both ends poll in turn until the batch has been received and its sends have completed.
void stream(RdEnd& from, RdEnd& to, int batch) {
  const Counting counting;
  from.send(batch);
  int left = 2 * batch;
  for (Deadline deadline; left != 0; deadline.pause("completions")) {
    if (const int count = poll_successes(to.cq.get(), kLargestBatch)) {
      to.post(to.qp.get(), count);
      left -= count;
    }
    left -= poll_successes(from.cq.get(), kLargestBatch);
  }
}

// One poll finds the message, and the completion of the send that it answers.
void reply(RdEnd& from, RdEnd& to, int completions = 2) {
  const Counting counting;
  from.send(1);
  collect(to.cq.get(), completions);
  to.post(to.qp.get(), 1);
}

// The background threads get time to make whatever connection the traffic earns.
void measure_settled(const std::string& row, int batch, const std::function<void()>& step) {
  for (int pauses = 0; wanted(row) && pauses < 24; ++pauses) {
    for (int done = 0; done < kPerWindow / 8; done += batch) step();
    std::this_thread::sleep_for(std::chrono::milliseconds(30));
  }
  measure(row, batch, kPerWindow, step);
}

void measure_rd(const std::string& prefix, bool with_batches) {
  const ScopedEnv rd("VERBSHIM_RD", "require");
  const auto with_a_pair = [](const auto& use) {
    RdEnd one("sim0");
    RdEnd other("sim1");
    one.aim_at(other);
    other.aim_at(one);
    use(one, other);
  };
  for (const int batch : {1, 16, kLargestBatch}) {
    if (batch != 1 && !with_batches) continue;
    with_a_pair([&](RdEnd& one, RdEnd& other) {
      measure_settled(prefix + (batch == 1 ? "single" : "batch" + std::to_string(batch)), batch,
                      [&] { stream(one, other, batch); });
    });
  }
  with_a_pair([&](RdEnd& one, RdEnd& other) {
    reply(other, one, 1);
    measure_settled(prefix + "pingpong", 2, [&] {
      reply(one, other);
      reply(other, one);
    });
  });
}

void run() {
  if (wanted("untouched.")) {
    Side side("sim0");
    measure_plain("untouched.", side);
  }
  if (wanted("plain.")) {
    Fan fan(1);
    measure_plain("plain.", fan.to);
  }
  for (const int connections : {1, 64, 4096}) measure_srq(connections);
  if (wanted("qp_ex.") || wanted("cq_ex.")) measure_extended();
  if (wanted("rd.")) measure_rd("rd.", true);
  // A pool this small has no slot to spare for a raw connection.
  const ScopedEnv small("VERBSHIM_POOL_SIZE", "2");
  if (wanted("rd_frames.")) measure_rd("rd_frames.", false);
}

}  // namespace
}  // namespace verbshim::test

int main(int argc, char** argv) try {
  verbshim::test::selected.assign(argv + 1, argv + argc);
  verbshim::test::run();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
