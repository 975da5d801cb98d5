#include "emul/device/rdma_cm.h"

#include <dlfcn.h>
#include <infiniband/ib.h>
#include <poll.h>

#include <cstring>

#include "common/descriptor.h"
#include "common/log.h"

namespace verbshim {
namespace {

constexpr int kResolveTimeoutMs = 2000;
constexpr int kBacklog = 1024;
constexpr uint8_t kRetryForever = 7;
// With AF_IB a request's private data begins where the kernel looks for an IP header. Only zeros
// there make it pass the request to an AF_IB listener.
constexpr size_t kIpHeaderBytes = 36;

// clang-format off
#define VERBSHIM_CM_CALLS(X)                                                                  \
  X(accept) X(ack_cm_event) X(bind_addr) X(connect) X(create_event_channel) X(create_id)      \
  X(destroy_event_channel) X(destroy_id) X(disconnect) X(establish) X(get_cm_event)           \
  X(init_qp_attr) X(listen) X(reject) X(resolve_addr) X(resolve_route) X(set_option)
// clang-format on

struct Library {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a declared name.
#define VERBSHIM_DECLARE_CALL(name) decltype(&rdma_##name) name;
  VERBSHIM_CM_CALLS(VERBSHIM_DECLARE_CALL)
#undef VERBSHIM_DECLARE_CALL
};

Library load() {
  void* handle = dlopen("librdmacm.so.1", RTLD_NOW | RTLD_NODELETE);
  const auto require = [](void* found) {
    if (found != nullptr) return found;
    log(LogLevel::error, "RD, XRC and events on iWARP need librdmacm: %s", dlerror());
    fail(ELIBACC);
  };
  require(handle);
  Library library{};
#define VERBSHIM_FIND_CALL(name) \
  library.name = reinterpret_cast<decltype(library.name)>(require(dlsym(handle, "rdma_" #name)));
  VERBSHIM_CM_CALLS(VERBSHIM_FIND_CALL)
#undef VERBSHIM_FIND_CALL
  return library;
}

const Library& rdma() {
  static const Library library = load();
  return library;
}

void send(int (*verb)(rdma_cm_id*, rdma_conn_param*), rdma_cm_id* id, const CmParameters& offer) {
  rdma_conn_param param{};
  param.private_data = offer.private_data.data();
  param.private_data_len = static_cast<uint8_t>(offer.private_data.size());
  param.responder_resources = offer.responder_resources;
  param.initiator_depth = offer.initiator_depth;
  param.retry_count = 7;
  param.rnr_retry_count = kRetryForever;
  param.qp_num = offer.qp_num;
  check(verb(id, &param));
}

sockaddr* as_sockaddr(sockaddr_storage& storage) { return reinterpret_cast<sockaddr*>(&storage); }

bool uses_gids(const rdma_cm_id& id) { return id.route.addr.src_addr.sa_family == AF_IB; }

// A service ID holds the port space and the port.
sockaddr_storage gid_address(const Ip& gid, uint16_t pkey, rdma_port_space space, uint16_t port) {
  sockaddr_ib address{};
  address.sib_family = AF_IB;
  address.sib_pkey = pkey;
  memcpy(&address.sib_addr, gid.bytes.data(), gid.bytes.size());
  address.sib_sid = htobe64(uint64_t{space} << 16 | port);
  address.sib_sid_mask = UINT64_MAX;
  sockaddr_storage storage{};
  memcpy(&storage, &address, sizeof(address));
  return storage;
}

}  // namespace

void CmChannel::Close::operator()(rdma_event_channel* channel) const {
  rdma().destroy_event_channel(channel);
}

CmChannel::CmChannel() : channel_(check(rdma().create_event_channel())) { make_non_blocking(fd()); }

std::optional<CmEvent> CmChannel::next(int timeout_ms) {
  pollfd readable{.fd = fd(), .events = POLLIN, .revents = 0};
  int ready = 0;
  while ((ready = poll(&readable, 1, timeout_ms)) < 0 && errno == EINTR) {
  }
  rdma_cm_event* event = nullptr;
  if (ready <= 0 || rdma().get_cm_event(channel_.get(), &event) != 0) return std::nullopt;
  const rdma_conn_param& param = event->param.conn;
  CmEvent copy{.type = event->event,
               .status = event->status,
               .id = event->id,
               .owner = reinterpret_cast<uintptr_t>(event->id->context),
               // The kernel has swapped these two to this end's point of view.
               .peer_initiator_depth = param.responder_resources,
               .peer_responder_resources = param.initiator_depth,
               .length = param.private_data != nullptr ? param.private_data_len : size_t{0},
               .private_data = {}};
  const size_t skipped = copy.type == RDMA_CM_EVENT_CONNECT_REQUEST && uses_gids(*copy.id)
                             ? std::min(copy.length, kIpHeaderBytes)
                             : 0;
  copy.length -= skipped;
  std::copy_n(static_cast<const std::byte*>(param.private_data) + skipped, copy.length,
              copy.private_data.begin());
  rdma().ack_cm_event(event);
  return copy;
}

void CmId::Destroy::operator()(rdma_cm_id* id) const {
  const NoCancel no_cancel;
  rdma().destroy_id(id);
}

// The IB port space keeps clear of programs' own ports; iWARP has only TCP's.
CmId::CmId(CmChannel& channel, const Device& device, uint64_t owner)
    : CmId(channel, device.is_iwarp() ? RDMA_PS_TCP : RDMA_PS_IB, owner) {}

CmId::CmId(CmChannel& channel, rdma_port_space space, uint64_t owner) {
  rdma_cm_id* id = nullptr;
  check(rdma().create_id(channel.channel_.get(), &id, reinterpret_cast<void*>(owner), space));
  id_.reset(id);
}

bool CmId::is_on(const Device& device) const {
  // librdmacm opens a context of its own, so only the names compare.
  return id_->verbs != nullptr && strcmp(id_->verbs->device->name, device.name()) == 0;
}

Route CmId::route() const {
  const rdma_addr& ends = id_->route.addr;
  return {Ip::of(ends.src_addr), Ip::of(ends.dst_addr),
          ends.src_addr.sa_family == AF_INET6 ? ends.src_sin6.sin6_scope_id : 0, uses_gids(*id_),
          ends.addr.ibaddr.pkey};
}

uint16_t CmId::local_port() const { return ntohs(id_->route.addr.src_sin.sin_port); }

int CmId::listen(const sockaddr_storage& address) {
  sockaddr_storage copy = address;
  if (rdma().bind_addr(get(), as_sockaddr(copy)) != 0) return errno;
  return errno_of(rdma().listen(get(), kBacklog));
}

int CmId::listen_everywhere(uint16_t port, bool with_ipv6) {
  int only_ipv6 = 0;
  if (with_ipv6 && rdma().set_option(get(), RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &only_ipv6,
                                     sizeof(only_ipv6)) != 0) {
    return errno;
  }
  sockaddr_in any_ipv4{};
  any_ipv4.sin_family = AF_INET;
  const Ip any = with_ipv6 ? Ip{} : Ip::of(reinterpret_cast<const sockaddr&>(any_ipv4));
  return listen(any.socket_address(port, 0));
}

int CmId::listen_on_infiniband(const Route& route, uint16_t port) {
  return listen(gid_address(route.local, route.pkey, id_->ps, port));
}

void CmId::set_traffic_class(uint8_t traffic_class) {
  check(rdma().set_option(get(), RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &traffic_class,
                          sizeof(traffic_class)));
}

void CmId::resolve_address(const Route& route, uint16_t port) {
  sockaddr_storage source = route.local.socket_address(0, route.interface);
  sockaddr_storage destination = route.remote.socket_address(port, route.interface);
  if (route.is_infiniband) {
    source = gid_address(route.local, route.pkey, id_->ps, 0);
    destination = gid_address(route.remote, route.pkey, id_->ps, port);
  }
  check(
      rdma().resolve_addr(get(), as_sockaddr(source), as_sockaddr(destination), kResolveTimeoutMs));
}

void CmId::resolve_route() { check(rdma().resolve_route(get(), kResolveTimeoutMs)); }

void CmId::set_path(const ibv_path_record& path) {
  ibv_path_data data{IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL, 0,
                     path};
  check(rdma().set_option(get(), RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &data, sizeof(data)));
}

int CmId::attributes_for(ibv_qp_state state, ibv_qp_attr& attr) {
  int mask = 0;
  attr = {};
  attr.qp_state = state;
  check(rdma().init_qp_attr(get(), &attr, &mask));
  return mask;
}

void CmId::connect(const CmParameters& offer) {
  std::vector<std::byte> data(uses_gids(*id_) ? kIpHeaderBytes : 0);
  data.insert(data.end(), offer.private_data.begin(), offer.private_data.end());
  CmParameters request = offer;
  request.private_data = data;
  send(rdma().connect, get(), request);
}

void CmId::accept(const CmParameters& offer) { send(rdma().accept, get(), offer); }

void CmId::establish() { check(rdma().establish(get())); }

void CmId::reject(std::span<const std::byte> private_data) noexcept {
  rdma().reject(get(), private_data.data(), static_cast<uint8_t>(private_data.size()));
}

void CmId::disconnect() noexcept { rdma().disconnect(get()); }

}  // namespace verbshim
