#include "tools/features.h"

#include <cstdlib>
#include <list>
#include <stdexcept>

#include "common/settings/catalog.h"
#include "tools/traffic.h"

namespace verbshim::tools {
namespace {

void join(ibv_qp* one, ibv_qp* other, const Route& route) {
  activate(one, route, other->qp_num);
  activate(other, route, one->qp_num);
}

// RC connections of one port to itself, made as its transport requires.
class RcLoopback {
 public:
  RcLoopback(const CheckRequest& where, const OptionalVerbs& verbs)
      : bench(open(where), verbs), traffic(bench) {}

  Path connect(ibv_srq* srq = nullptr) {
    const Link& link = links_.emplace_back(
        manager_ ? manager_->connect(bench, srq)
                 : Link{bench.make_qp(IBV_QPT_RC), bench.make_qp(IBV_QPT_RC, srq)});
    if (!manager_) join(link.sender.get(), link.receiver.get(), route_);
    return {link.sender.get(), link.receiver.get(), srq};
  }

  std::string exercise_two_connections() {
    const std::array paths{connect(shared.get()), connect(shared.get())};
    return traffic.exercise(paths) + " on 2 connections";
  }

 private:
  Owned<ibv_context> open(const CheckRequest& where) {
    Owned<ibv_context> context = open_device(where.device);
    route_ = find_route(context.get(), where.port, where.gid_index);
    if (context->device->transport_type != IBV_TRANSPORT_IWARP) return context;
    return manager_.emplace(where.device).context();
  }

  Route route_;
  std::optional<ConnectionManager> manager_;

 public:
  const Workbench bench;
  Traffic traffic;
  Owned<ibv_srq> shared;

 private:
  std::list<Link> links_;
};

constexpr OptionalVerbs kCqEx{.cq_ex = true};
constexpr OptionalVerbs kQpEx{.qp_ex = true};
constexpr OptionalVerbs kInlineData{.inline_bytes = 63};

template <const OptionalVerbs& kVerbs>
std::string test_connections(const CheckRequest& where) {
  return RcLoopback(where, kVerbs).exercise_two_connections();
}

std::string test_srq(const CheckRequest& where) {
  RcLoopback loopback(where, {});
  loopback.shared = loopback.bench.make_srq();
  return loopback.exercise_two_connections();
}

void grow(ibv_cq* cq) {
  const int entries = 4 * cq->cqe;
  must(ibv_resize_cq(cq, entries), "ibv_resize_cq");
  if (cq->cqe < entries) throw std::runtime_error("the CQ is smaller than was asked for");
}

std::string test_cq_resize(const CheckRequest& where) {
  RcLoopback loopback(where, {});
  const std::array before{loopback.connect(), loopback.connect()};
  loopback.traffic.send_burst(before[0]);
  grow(loopback.bench.receive_cq.get());
  const std::array paths{loopback.connect(), before[1]};
  loopback.traffic.verify_burst(before[0]);
  return loopback.traffic.exercise(paths) + " after growing a CQ in use";
}

ibv_qp_attr query(ibv_qp* qp) {
  ibv_qp_attr attributes{};
  ibv_qp_init_attr created{};
  must(ibv_query_qp(qp, &attributes, IBV_QP_STATE | IBV_QP_CAP, &created), "ibv_query_qp");
  if (created.send_cq != qp->send_cq || attributes.cap.max_send_wr < Workbench::kDepth) {
    throw std::runtime_error("ibv_query_qp describes another queue pair");
  }
  return attributes;
}

std::string test_query_qp(const CheckRequest& where) {
  RcLoopback loopback(where, {});
  const Path path = loopback.connect();
  if (query(path.sender).qp_state != IBV_QPS_RTS) {
    throw std::runtime_error("a connected queue pair is not in RTS");
  }
  return loopback.traffic.exercise({&path, 1}) + " after a query";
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

template <const OptionalVerbs& kVerbs>
std::string probe_with(const Workbench& bench) {
  const Workbench with(Owned<ibv_context>(bench.context.get(), [](ibv_context*) {}), kVerbs);
  const Owned<ibv_qp> qp = with.make_qp(IBV_QPT_RC);
  if (kVerbs.qp_ex && ibv_qp_to_qp_ex(qp.get()) == nullptr) fail("ibv_qp_to_qp_ex", EOPNOTSUPP);
  return "";
}

std::string probe_inline_data(const Workbench& bench) {
  // Returns the bytes that are granted.
  const auto ask_for = [&](uint32_t bytes) {
    ibv_qp_init_attr_ex attributes = bench.describe_qp(IBV_QPT_RC);
    attributes.cap.max_inline_data = bytes;
    const Owned<ibv_qp> qp(ibv_create_qp_ex(bench.context.get(), &attributes), ibv_destroy_qp);
    return qp ? attributes.cap.max_inline_data : 0;
  };
  constexpr uint32_t kMoreThanAnyWqeHolds = 1 << 20;
  if (ask_for(1) == 0) throw std::runtime_error("the device grants none");
  if (ask_for(kMoreThanAnyWqeHolds) >= kMoreThanAnyWqeHolds) {
    throw std::runtime_error("the device ignores it");
  }
  return "";
}

std::string probe_cq_resize(const Workbench& bench) {
  grow(bench.receive_cq.get());
  return "";
}

std::string probe_query_qp(const Workbench& bench) {
  query(bench.make_qp(IBV_QPT_RC).get());
  return "";
}

}  // namespace

const std::array<Feature, 8> kFeatures{{
    {"srq", "always", "emulating an SRQ", probe_srq, test_srq},
    {"xrc", "always", "emulating XRC", probe_xrc, test_xrc},
    {"rd", "require", "reliable datagrams on queue pair", probe_rd, test_rd},
    {"cq_ex", "always", "emulating ibv_create_cq_ex", probe_with<kCqEx>, test_connections<kCqEx>},
    {"qp_ex", "always", "emulating ibv_qp_ex", probe_with<kQpEx>, test_connections<kQpEx>},
    {"cq_resize", "always", "emulating ibv_resize_cq", probe_cq_resize, test_cq_resize},
    {"inline_data", "always", "emulating inline data", probe_inline_data,
     test_connections<kInlineData>},
    {"query_qp", "always", "emulating ibv_query_qp", probe_query_qp, test_query_qp},
}};

void emulate_only(const Feature* wanted) {
  for (const Feature& feature : kFeatures) {
    setenv(settings::variable_of(*settings::find_setting(feature.key)).c_str(),
           &feature == wanted ? feature.forcing : "off", 1);
  }
}

std::string test_plain_rc(const CheckRequest& where) {
  return RcLoopback(where, {}).exercise_two_connections();
}

}  // namespace verbshim::tools
