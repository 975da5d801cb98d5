#include "tools/features.h"

#include <cstdlib>
#include <stdexcept>

#include "common/settings/catalog.h"
#include "tools/verbs/traffic.h"

namespace verbshim::tools {
namespace {

std::string exercise_two_connections(TestBed& bed, RcConnections& connections) {
  Traffic traffic(bed, connections.bench());
  const std::array paths{connections.connect(), connections.connect()};
  return traffic.exercise(paths) + " on 2 connections";
}

constexpr OptionalVerbs kCqEx{.cq_ex = true};
constexpr OptionalVerbs kQpEx{.qp_ex = true};
constexpr OptionalVerbs kInlineData{.inline_bytes = 63};

template <const OptionalVerbs& kVerbs>
std::string test_connections(TestBed& bed) {
  RcConnections connections(bed, kVerbs);
  return exercise_two_connections(bed, connections);
}

std::string test_srq(TestBed& bed) {
  RcConnections connections(bed, {});
  connections.share_receives();
  return exercise_two_connections(bed, connections);
}

void grow(ibv_cq* cq) {
  const int entries = 4 * cq->cqe;
  must(ibv_resize_cq(cq, entries), "ibv_resize_cq");
  if (cq->cqe < entries) throw std::runtime_error("the CQ is smaller than was asked for");
}

std::string test_cq_resize(TestBed& bed) {
  RcConnections connections(bed, {});
  Traffic traffic(bed, connections.bench());
  const std::array before{connections.connect(), connections.connect()};
  traffic.send_burst(before[0]);
  bed.wait_for_other_end();
  grow(connections.bench().receive_cq.get());
  const std::array paths{connections.connect(), before[1]};
  traffic.verify_burst(before[0]);
  return traffic.exercise(paths) + " after growing a CQ in use";
}

ibv_qp_attr query(ibv_qp* qp) {
  ibv_qp_attr attributes{};
  ibv_qp_init_attr created{};
  must(ibv_query_qp(qp, &attributes, IBV_QP_STATE | IBV_QP_CAP, &created), "ibv_query_qp");
  if (created.send_cq != qp->send_cq || attributes.cap.max_send_wr < OptionalVerbs().depth) {
    throw std::runtime_error("ibv_query_qp describes another queue pair");
  }
  return attributes;
}

std::string test_query_qp(TestBed& bed) {
  RcConnections connections(bed, {});
  const Path path = connections.connect();
  if (query(path.sender).qp_state != IBV_QPS_RTS) {
    throw std::runtime_error("a connected queue pair is not in RTS");
  }
  return Traffic(bed, connections.bench()).exercise({&path, 1}) + " after a query";
}

std::string test_rd(TestBed& bed) {
  DatagramEndpoints endpoints(bed, {});
  Traffic traffic(bed, endpoints.bench());
  const std::array ends{endpoints.add(), endpoints.add()};
  const std::array paths{endpoints.path(ends[0], ends[1]), endpoints.path(ends[1], ends[0])};
  return traffic.exercise(paths) + " in both directions";
}

std::string test_xrc(TestBed& bed) {
  XrcConnection connection(bed, {});
  Traffic traffic(bed, connection.bench());
  const std::array paths{connection.add_srq(), connection.add_srq()};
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
    {"xrc", "always", "emulating XRC", probe_xrc, test_xrc, true},
    {"rd", "require", "reliable datagrams on queue pair", probe_rd, test_rd, true},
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

const Feature& feature_named(std::string_view key) {
  return *std::ranges::find_if(kFeatures, [&](const Feature& each) { return each.key == key; });
}

std::string test_reach(TestBed& bed) {
  RcConnections connections(bed, {});
  Traffic traffic(bed, connections.bench());
  return traffic.probe(connections.connect());
}

std::string test_plain_rc(TestBed& bed) {
  RcConnections connections(bed, {});
  return exercise_two_connections(bed, connections);
}

std::string test_rdma_cm(TestBed& bed) {
  RcConnections connections(bed, {}, RcConnections::Setup::rdma_cm);
  return exercise_two_connections(bed, connections);
}

}  // namespace verbshim::tools
