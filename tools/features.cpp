#include "tools/features.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <span>
#include <stdexcept>

namespace verbshim::tools {
namespace {

constexpr uint32_t kGrhBytes = 40;
// Around the sizes at which a message needs another packet, or takes another path in the plugin.
constexpr std::array<uint32_t, 8> kSizes{1, 63, 256, 1025, 4096, 8192, 8193, 40000};
constexpr uint32_t kSlotBytes = kGrhBytes + kSizes.back();
constexpr uint32_t kRounds = 4;

ibv_wc await_success(ibv_cq* cq, const std::string& what) {
  constexpr std::chrono::seconds kPatience{15};
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  ibv_wc completion{};
  int count = 0;
  while ((count = ibv_poll_cq(cq, 1, &completion)) == 0) {
    if (std::chrono::steady_clock::now() > deadline) {
      throw std::runtime_error(what + " did not complete in " + std::to_string(kPatience.count()) +
                               " s");
    }
    usleep(100);
  }
  if (count < 0) throw std::runtime_error("ibv_poll_cq failed");
  if (completion.status != IBV_WC_SUCCESS) {
    throw std::runtime_error(what + " failed: " + ibv_wc_status_str(completion.status));
  }
  return completion;
}

// One way for messages to go. They are received through `srq` if there is one.
struct Path {
  ibv_qp* sender;
  ibv_qp* receiver;
  ibv_srq* srq;
  ibv_send_wr addressing{};
};

// Sends bursts of distinct messages and verifies every byte of them.
class Traffic {
 public:
  explicit Traffic(const Workbench& bench)
      : bench_(bench),
        memory_(2 * kSizes.size() * kSlotBytes),
        region_(own(
            ibv_reg_mr(bench.pd.get(), memory_.data(), memory_.size(), int{IBV_ACCESS_LOCAL_WRITE}),
            ibv_dereg_mr, "ibv_reg_mr")) {}

  std::string exercise(std::span<const Path> paths) {
    for (uint32_t round = 0; round < kRounds; ++round) {
      const Path& path = paths[round % paths.size()];
      for (size_t i = 0; i < kSizes.size(); ++i) post_receive(path, i);
      for (size_t i = 0; i < kSizes.size(); ++i) post_send(path, i);
      for (size_t i = 0; i < kSizes.size(); ++i) await_success(bench_.send_cq.get(), "a send");
      for (size_t i = 0; i < kSizes.size(); ++i) verify(path, i);
    }
    return std::to_string(kRounds * kSizes.size()) + " messages of " +
           std::to_string(kSizes.front()) + " to " + std::to_string(kSizes.back()) +
           " bytes verified";
  }

 private:
  uint8_t* outgoing(size_t index) { return &memory_[2 * index * kSlotBytes]; }
  uint8_t* incoming(size_t index) { return outgoing(index) + kSlotBytes; }
  ibv_sge sge(const uint8_t* data, uint32_t length) const {
    return {reinterpret_cast<uintptr_t>(data), length, region_->lkey};
  }

  void post_receive(const Path& path, size_t index) {
    ibv_sge buffer = sge(incoming(index), kSlotBytes);
    ibv_recv_wr request{.wr_id = index, .next = nullptr, .sg_list = &buffer, .num_sge = 1};
    ibv_recv_wr* bad = nullptr;
    must(path.srq != nullptr ? ibv_post_srq_recv(path.srq, &request, &bad)
                             : ibv_post_recv(path.receiver, &request, &bad),
         "posting a receive");
  }

  void post_send(const Path& path, size_t index) {
    std::generate_n(outgoing(index), kSizes[index], [this] {
      noise_ = noise_ * 1664525 + 1013904223;
      return noise_ >> 24;
    });
    ibv_sge buffer = sge(outgoing(index), kSizes[index]);
    ibv_send_wr request = path.addressing;
    request.opcode = IBV_WR_SEND;
    request.sg_list = &buffer;
    request.num_sge = 1;
    ibv_send_wr* bad = nullptr;
    must(ibv_post_send(path.sender, &request, &bad), "ibv_post_send");
  }

  void verify(const Path& path, size_t index) {
    const std::string name = "the receive of " + std::to_string(kSizes[index]) + " bytes";
    const ibv_wc completion = await_success(bench_.receive_cq.get(), name);
    const auto expect = [&](bool holds, const char* fault) {
      if (!holds) throw std::runtime_error(name + " " + fault);
    };
    const uint32_t header = path.sender->qp_type == IBV_QPT_UD ? kGrhBytes : 0;
    expect(completion.wr_id == index, "came out of order");
    expect(completion.qp_num == path.receiver->qp_num, "names the wrong queue pair");
    expect(completion.byte_len == header + kSizes[index], "has the wrong length");
    expect(std::equal(outgoing(index), outgoing(index) + kSizes[index], incoming(index) + header),
           "holds wrong data");
  }

  const Workbench& bench_;
  std::vector<uint8_t> memory_;
  Owned<ibv_mr> region_;
  uint32_t noise_ = 1;
};

void join(ibv_qp* one, ibv_qp* other, const Route& route) {
  activate(one, route, other->qp_num);
  activate(other, route, one->qp_num);
}

std::string test_connections(const CheckRequest& where, bool shared) {
  Owned<ibv_context> context = open_device(where.device);
  const Route route = find_route(context.get(), where.port, where.gid_index);
  std::optional<ConnectionManager> manager;
  if (context->device->transport_type == IBV_TRANSPORT_IWARP) {
    context = manager.emplace(where.device).context();
  }
  const Workbench bench(std::move(context));
  Traffic traffic(bench);
  const Owned<ibv_srq> srq = shared ? bench.make_srq() : nullptr;
  std::array<Link, 2> links;
  std::vector<Path> paths;
  for (Link& link : links) {
    link = manager ? manager->connect(bench, srq.get())
                   : Link{bench.make_qp(IBV_QPT_RC), bench.make_qp(IBV_QPT_RC, srq.get())};
    if (!manager) join(link.sender.get(), link.receiver.get(), route);
    paths.push_back({link.sender.get(), link.receiver.get(), srq.get()});
  }
  return traffic.exercise(paths) + " on 2 connections";
}

std::string test_rd(const CheckRequest& where) {
  const Workbench bench(open_device(where.device));
  Route route = find_route(bench.context.get(), where.port, where.gid_index);
  Traffic traffic(bench);
  const auto ah =
      own(ibv_create_ah(bench.pd.get(), &route.address), ibv_destroy_ah, "ibv_create_ah");
  const std::array ends{bench.make_qp(IBV_QPT_UD), bench.make_qp(IBV_QPT_UD)};
  std::array paths{Path{ends[0].get(), ends[1].get(), nullptr},
                   Path{ends[1].get(), ends[0].get(), nullptr}};
  for (Path& path : paths) {
    activate(path.sender, route);
    path.addressing.wr.ud = {ah.get(), path.receiver->qp_num, kQkey};
  }
  return traffic.exercise(paths) + " in both directions";
}

std::string test_xrc(const CheckRequest& where) {
  const Workbench bench(open_device(where.device));
  const Route route = find_route(bench.context.get(), where.port, where.gid_index);
  Traffic traffic(bench);
  const Owned<ibv_xrcd> xrcd = bench.make_xrcd();
  const std::array queues{bench.make_xrc_srq(xrcd.get()), bench.make_xrc_srq(xrcd.get())};
  ibv_qp_init_attr_ex attributes{};
  attributes.qp_type = IBV_QPT_XRC_RECV;
  attributes.comp_mask = IBV_QP_INIT_ATTR_XRCD;
  attributes.xrcd = xrcd.get();
  const auto receiver =
      own(ibv_create_qp_ex(bench.context.get(), &attributes), ibv_destroy_qp, "ibv_create_qp_ex");
  const Owned<ibv_qp> sender = bench.make_qp(IBV_QPT_XRC_SEND);
  join(sender.get(), receiver.get(), route);
  std::vector<Path> paths;
  for (const Owned<ibv_srq>& srq : queues) {
    paths.push_back({sender.get(), receiver.get(), srq.get()});
    must(ibv_get_srq_num(srq.get(), &paths.back().addressing.qp_type.xrc.remote_srqn),
         "ibv_get_srq_num");
  }
  return traffic.exercise(paths) + " through 2 SRQs";
}

std::string probe_srq(const Workbench& bench) {
  bench.make_srq().reset();
  ibv_device_attr limits{};
  must(ibv_query_device(bench.context.get(), &limits), "ibv_query_device");
  return limits.max_srq > 0
             ? ""
             : "max_srq reads 0 unless srq = always, so only programs that need an SRQ make one";
}

std::string probe_xrc(const Workbench& bench) {
  bench.make_xrc_srq(bench.make_xrcd().get()).reset();
  return "";
}

std::string probe_rd(const Workbench& bench) {
  bench.make_qp(IBV_QPT_UD).reset();
  return "";
}

}  // namespace

const std::array<Feature, 3> kFeatures{{
    {"srq", "always", "emulating an SRQ", probe_srq,
     [](const CheckRequest& where) { return test_connections(where, true); }},
    {"xrc", "always", "emulating XRC", probe_xrc, test_xrc},
    {"rd", "require", "reliable datagrams on queue pair", probe_rd, test_rd},
}};

std::string test_plain_rc(const CheckRequest& where) { return test_connections(where, false); }

}  // namespace verbshim::tools
