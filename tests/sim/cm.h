#pragma once

// The connection manager behind the stand-in for librdmacm.

#include <infiniband/ib.h>
#include <rdma/rdma_cma.h>

#include <list>

#include "tests/sim/objects.h"

namespace sim {

using Bytes = std::vector<uint8_t>;

// The private data that each InfiniBand message carries. The receiver always sees all of it.
constexpr size_t request_data_size = 56;
constexpr size_t ip_header_size = 36;  // Of a request, in front of that. AF_IB leaves it to users.
constexpr size_t reply_data_size = 196;
constexpr size_t reject_data_size = 148;

// One end's side of a connection, as its request or reply tells it.
struct Offer {
  uint64_t serial;
  rdma_conn_param param;
  Bytes data;
};

struct CmId : rdma_cm_id {
  enum class State {
    idle,
    bound,
    listening,
    address_known,
    route_known,
    connecting,
    requested,
    accepted,
    replied,
    connected,
    disconnecting,
    closed
  } state;
  uint64_t serial;  // Messages name an id by this, since it may be gone when they arrive.
  Host* host;
  Host* peer_host;
  bool owns_port;
  bool only_its_family;
  uint8_t ack_timeout;
  rdma_conn_param param;
  Offer peer;
  ibv_sa_path_rec path;  // On InfiniBand.
  int events_held;       // Read and not yet acknowledged.
};

struct CmEvent : rdma_cm_event {
  Bytes data;
};

struct CmChannel : rdma_event_channel {
  std::list<std::unique_ptr<CmEvent>> events;  // The descriptor is readable while there is one.
};

struct Cm {
  uint64_t next_serial = 1;
  uint16_t next_port = 0;
  std::map<uint64_t, std::unique_ptr<CmId>> ids;
  std::map<std::tuple<const Host*, int, uint16_t>, CmId*> ports;
};
Cm& cm();

inline bool uses_gids(const CmId& id) { return id.route.addr.src_addr.sa_family == AF_IB; }
// In network order.
uint16_t port_of(const sockaddr& address);

CmId& add_id(rdma_event_channel* channel, void* context, rdma_port_space space, Host& host);
void remove_id(CmId& id);
CmEvent& queue_event(CmId& id, rdma_cm_event_type type, int status = 0);
std::unique_ptr<CmEvent> take_event(CmChannel& channel);

void send_request(CmId& id, const rdma_conn_param& param);
void send_reply(CmId& id, const rdma_conn_param& param);
void send_ready(CmId& id);
void send_reject(CmId& id, const void* data, size_t length);
void send_disconnect(CmId& id);

}  // namespace sim
