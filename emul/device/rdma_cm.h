#pragma once

#include <rdma/rdma_cma.h>

#include <span>

#include "emul/device/address.h"

namespace verbshim {

// librdmacm, loaded at first need so that programs with nothing to connect never pay for it.
// It holds a global mutex while it opens and closes devices and protection domains, so the hooks
// for those verbs must not come here.

// A copy of an event, which has been acknowledged already.
struct CmEvent {
  rdma_cm_event_type type;
  int status;
  rdma_cm_id* id;
  uint64_t owner;  // What the id was given; for a request, the listener's.
  uint8_t peer_initiator_depth;
  uint8_t peer_responder_resources;
  size_t length;
  std::array<std::byte, 256> private_data;

  [[nodiscard]] std::span<const std::byte> data() const { return {private_data.data(), length}; }
};

// Owns an RDMA CM event channel. One thread at a time reads it.
class CmChannel {
 public:
  CmChannel();

  [[nodiscard]] int fd() const { return channel_->fd; }
  // Waits at most `timeout_ms` for an event.
  std::optional<CmEvent> next(int timeout_ms = 0);

 private:
  friend class CmId;
  struct Close {
    void operator()(rdma_event_channel* channel) const;
  };

  std::unique_ptr<rdma_event_channel, Close> channel_;
};

// What one end tells the other when it connects or accepts.
struct CmParameters {
  uint32_t qp_num;
  uint8_t initiator_depth;
  uint8_t responder_resources;
  std::span<const std::byte> private_data;
};

// Owns an RDMA CM id, which one thread at a time uses. Calls throw on failure unless they return a
// result.
class CmId {
 public:
  CmId() = default;
  CmId(CmChannel& channel, const Device& device, uint64_t owner = 0);
  CmId(CmChannel& channel, rdma_port_space space, uint64_t owner = 0);
  // Takes over the id of a connection request.
  explicit CmId(rdma_cm_id* requested) : id_(requested) {}

  explicit operator bool() const { return id_ != nullptr; }
  [[nodiscard]] rdma_cm_id* get() const { return id_.get(); }
  void set_owner(uint64_t owner) { id_->context = reinterpret_cast<void*>(owner); }
  [[nodiscard]] bool is_on(const Device& device) const;
  [[nodiscard]] Route route() const;
  [[nodiscard]] uint16_t local_port() const;

  // These return an errno, since a port in use is no surprise.
  int listen(const sockaddr_storage& address);
  int listen_everywhere(uint16_t port, bool with_ipv6);
  // On the route's local GID, or on every GID if that is zero.
  int listen_on_infiniband(const Route& route, uint16_t port);

  void set_traffic_class(uint8_t traffic_class);
  void resolve_address(const Route& route, uint16_t port);
  void resolve_route();
  // In place of that, for a path that no subnet manager is asked for.
  void set_path(const ibv_path_record& path);
  // The attributes with which the kernel wants a queue pair moved to `state`.
  int attributes_for(ibv_qp_state state, ibv_qp_attr& attr);
  void connect(const CmParameters& offer);
  void accept(const CmParameters& offer);
  void establish();
  void reject(std::span<const std::byte> private_data) noexcept;
  void disconnect() noexcept;

 private:
  struct Destroy {
    void operator()(rdma_cm_id* id) const;
  };

  std::unique_ptr<rdma_cm_id, Destroy> id_;
};

}  // namespace verbshim
