#include "emul/cm/infiniband.h"

#include <cstring>

namespace verbshim {
namespace {

constexpr int kAnswerTimeoutMs = 1000;
constexpr size_t kPrefixBytes = 8;
constexpr uint8_t kOneReversiblePath = 0x81;

// The private data of the answer; docs/wire-format.md describes it.
struct GidAnswer {
  std::array<char, 4> magic{'v', 's', 'h', 'g'};
  Ip gid;
};
static_assert(sizeof(GidAnswer) == 20);

bool comes(CmChannel& channel, rdma_cm_event_type type) {
  const std::optional<CmEvent> event = channel.next(kAnswerTimeoutMs);
  return event && event->type == type;
}

}  // namespace

GidLookup look_up_gid(const Device& device, const Path& path, uint16_t port) {
  using Result = GidLookup::Result;
  ibv_port_attr link{};
  check(ibv_query_port(device.context(), path.attr.port_num, &link));
  CmChannel channel;
  CmId id(channel, RDMA_PS_UDP);
  id.resolve_address(path.route, port);
  if (!comes(channel, RDMA_CM_EVENT_ADDR_RESOLVED)) fail(ENETUNREACH);

  // With a hop limit of zero the request has no GRH, so nothing reads the stand-in for the GID.
  ibv_path_record by_lid{};
  memcpy(&by_lid.sgid, path.route.local.bytes.data(), sizeof(by_lid.sgid));
  memcpy(&by_lid.dgid, path.route.remote.bytes.data(), sizeof(by_lid.dgid));
  by_lid.slid = htobe16(link.lid | path.attr.src_path_bits);
  by_lid.dlid = htobe16(path.attr.dlid);
  by_lid.reversible_numpath = kOneReversiblePath;
  by_lid.pkey = path.route.pkey;
  by_lid.qosclass_sl = htobe16(path.attr.sl);
  by_lid.mtu = IBV_MTU_256;
  id.set_path(by_lid);
  if (!comes(channel, RDMA_CM_EVENT_ROUTE_RESOLVED)) fail(ENETUNREACH);

  id.connect({});
  const std::optional<CmEvent> event = channel.next(kAnswerTimeoutMs);
  if (!event || event->status < 0) return {Result::no_answer, {}};
  GidAnswer answer;
  if (event->length < sizeof(answer) ||
      memcmp(event->private_data.data(), &answer.magic, sizeof(answer.magic)) != 0) {
    return {Result::nobody_listens, {}};
  }
  memcpy(answer.gid.bytes.data(), &event->private_data[offsetof(GidAnswer, gid)], sizeof(Ip));
  return {Result::found, answer.gid};
}

// An acceptance would need a queue pair, and a rejection carries as much.
void tell_gid(CmId& request) {
  const GidAnswer answer{.gid = request.route().local};
  request.reject(std::as_bytes(std::span(&answer, 1)));
}

std::optional<ibv_sa_path_rec> find_return_path(const Device& device, const Route& route) {
  if (memcmp(route.local.bytes.data(), route.remote.bytes.data(), kPrefixBytes) == 0) {
    return std::nullopt;
  }
  CmChannel channel;
  CmId id(channel, device);
  id.resolve_address(route, 0);
  if (!comes(channel, RDMA_CM_EVENT_ADDR_RESOLVED)) return std::nullopt;
  id.resolve_route();
  if (!comes(channel, RDMA_CM_EVENT_ROUTE_RESOLVED) || id.get()->route.num_paths == 0) {
    return std::nullopt;
  }
  return *id.get()->route.path_rec;
}

}  // namespace verbshim
