#include "emul/transport/grh.h"

#include <netinet/ip.h>

#include <numeric>

namespace verbshim {
namespace {

constexpr uint8_t kHopLimit = 64;
constexpr uint8_t kInfinibandTransport = 0x1b;

iphdr ipv4_header(const Route& route) {
  iphdr header{};
  header.version = 4;
  header.ihl = sizeof(header) / 4;
  header.tot_len = htons(sizeof(header));
  header.ttl = kHopLimit;
  header.protocol = IPPROTO_UDP;
  memcpy(&header.saddr, &route.remote.bytes[12], sizeof(header.saddr));
  memcpy(&header.daddr, &route.local.bytes[12], sizeof(header.daddr));
  const auto words = std::bit_cast<std::array<uint16_t, sizeof(header) / 2>>(header);
  uint32_t sum = std::accumulate(words.begin(), words.end(), 0U);
  while (sum > 0xffff) sum = (sum & 0xffff) + (sum >> 16);
  header.check = static_cast<uint16_t>(~sum);
  return header;
}

}  // namespace

std::array<std::byte, kGrhBytes> incoming_grh(const Device& device, const Route& route,
                                              uint8_t port) {
  std::array<std::byte, kGrhBytes> bytes{};
  if (route.remote.is_v4() && !device.is_iwarp()) {
    const iphdr header = ipv4_header(route);
    memcpy(&bytes[kGrhBytes - sizeof(header)], &header, sizeof(header));
    return bytes;
  }
  ibv_grh grh{};
  grh.version_tclass_flow = htonl(6U << 28);
  grh.next_hdr = route.is_infiniband ? kInfinibandTransport : uint8_t{IPPROTO_UDP};
  grh.hop_limit = kHopLimit;
  memcpy(&grh.sgid, route.remote.bytes.data(), sizeof(grh.sgid));
  memcpy(&grh.dgid, route.local.bytes.data(), sizeof(grh.dgid));
  if (device.is_iwarp()) {
    // libibverbs looks the destination up in the GID table, which there holds a MAC address.
    grh.next_hdr = kInfinibandTransport;
    ibv_query_gid(device.context(), port, 0, &grh.dgid);
  }
  memcpy(bytes.data(), &grh, sizeof(grh));
  return bytes;
}

}  // namespace verbshim
