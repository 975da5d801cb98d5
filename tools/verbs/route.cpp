#include "tools/verbs/route.h"

#include <arpa/inet.h>

#include <array>
#include <cstring>
#include <stdexcept>

namespace verbshim::tools {
namespace {

uint8_t first_active_port(ibv_context* context) {
  ibv_device_attr device{};
  must(ibv_query_device(context, &device), "ibv_query_device");
  for (int number = 1; number <= device.phys_port_cnt; ++number) {
    ibv_port_attr port{};
    must(ibv_query_port(context, number, &port), "ibv_query_port");
    if (port.state == IBV_PORT_ACTIVE) return number;
  }
  throw std::runtime_error("no port is active; bring a link up");
}

// RoCE v2 before v1, and a routable address before a link-local one.
int best_gid(ibv_context* context, uint8_t port, int table_length, const Address& preferred) {
  int best = 0;
  int best_merit = 0;
  for (int index = 0; index < table_length; ++index) {
    ibv_gid_entry entry{};
    if (ibv_query_gid_ex(context, port, index, &entry, 0) != 0) continue;
    if (entry.gid_type != IBV_GID_TYPE_ROCE_V2) continue;
    const Address address = Address::of(entry.gid);
    if (address == preferred) return index;
    const int merit = address.rank();
    if (merit > best_merit) {
      best = index;
      best_merit = merit;
    }
  }
  return best;
}

}  // namespace

Address Address::of(const ibv_gid& gid) {
  Address address;
  memcpy(&address.bytes, gid.raw, sizeof address.bytes);
  return address;
}

Address Address::of(const sockaddr& socket_address) {
  if (socket_address.sa_family == AF_INET6) {
    return {reinterpret_cast<const sockaddr_in6&>(socket_address).sin6_addr};
  }
  Address address;
  if (socket_address.sa_family != AF_INET) return address;
  address.bytes.s6_addr16[5] = UINT16_MAX;
  address.bytes.s6_addr32[3] = reinterpret_cast<const sockaddr_in&>(socket_address).sin_addr.s_addr;
  return address;
}

std::optional<Address> Address::parse(const std::string& text) {
  const std::string as_ipv6 = text.find(':') == std::string::npos ? "::ffff:" + text : text;
  Address address;
  if (inet_pton(AF_INET6, as_ipv6.c_str(), &address.bytes) != 1) return std::nullopt;
  return address;
}

bool Address::is_within(const Subnet& subnet) const {
  for (unsigned bit = 0; bit < std::min(subnet.bits, 128U); ++bit) {
    const unsigned difference = bytes.s6_addr[bit / 8] ^ subnet.address[bit / 8];
    if ((difference & (0x80U >> (bit % 8))) != 0) return false;
  }
  return true;
}

ibv_gid Address::gid() const {
  ibv_gid gid{};
  memcpy(gid.raw, &bytes, sizeof bytes);
  return gid;
}

std::string Address::text() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  return is_ipv4() ? inet_ntop(AF_INET, &bytes.s6_addr32[3], text.data(), text.size())
                   : inet_ntop(AF_INET6, &bytes, text.data(), text.size());
}

Route find_route(ibv_context* context, const PortChoice& choice, const Address& preferred) {
  Route route{};
  ibv_ah_attr& address = route.address;
  address.port_num = choice.port != 0 ? choice.port : first_active_port(context);
  const std::string port_name = "port " + std::to_string(address.port_num);
  ibv_port_attr attributes{};
  must(ibv_query_port(context, address.port_num, &attributes), port_name.c_str());
  if (attributes.state != IBV_PORT_ACTIVE) throw std::runtime_error(port_name + " is not active");
  const int gid_index = choice.gid_index >= 0 ? choice.gid_index
                                              : best_gid(context, address.port_num,
                                                         attributes.gid_tbl_len, preferred);
  const std::string gid_name = port_name + ", GID " + std::to_string(gid_index);
  ibv_gid_entry entry{};
  must(ibv_query_gid_ex(context, address.port_num, gid_index, &entry, 0), gid_name.c_str());
  address.dlid = attributes.lid;
  address.is_global = 1;
  address.grh.dgid = entry.gid;
  address.grh.sgid_index = gid_index;
  address.grh.hop_limit = 64;
  route.mtu = attributes.active_mtu;
  route.source = Address::of(entry.gid);
  route.kind = transport_of(context, address.port_num);
  if (route.kind == "RoCE") route.kind += entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? " v2" : " v1";
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(AF_INET6, entry.gid.raw, text.data(), text.size());
  route.description = route.kind == "iWARP" ? gid_name : gid_name + " (" + text.data() + ")";
  return route;
}

void activate(ibv_qp* qp, const Route& route, uint32_t peer) {
  ibv_qp_attr attributes{};
  attributes.port_num = route.address.port_num;
  attributes.qkey = kQkey;
  attributes.ah_attr = route.address;
  attributes.path_mtu = route.mtu;
  attributes.dest_qp_num = peer;
  attributes.min_rnr_timer = 12;
  attributes.timeout = 17;
  attributes.retry_cnt = 6;  // Soft-RoCE takes 7 to mean without end.
  attributes.rnr_retry = 7;
  const auto step = [&](ibv_qp_state state, int mask, const char* what) {
    attributes.qp_state = state;
    must(ibv_modify_qp(qp, &attributes, IBV_QP_STATE | mask), what);
  };
  const bool connected = qp->qp_type != IBV_QPT_UD;
  const int responder =
      qp->qp_type == IBV_QPT_XRC_SEND ? 0 : IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  const int path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | responder;
  const int retries =
      IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
  step(IBV_QPS_INIT,
       IBV_QP_PKEY_INDEX | IBV_QP_PORT | (connected ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY),
       "ibv_modify_qp to INIT");
  step(IBV_QPS_RTR, connected ? path : 0, "ibv_modify_qp to RTR");
  if (qp->qp_type == IBV_QPT_XRC_RECV) return;
  step(IBV_QPS_RTS, IBV_QP_SQ_PSN | (connected ? retries : 0), "ibv_modify_qp to RTS");
}

}  // namespace verbshim::tools
