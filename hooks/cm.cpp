// librdmacm's own write(), by which it gives the kernel its commands.
#include <rdma/rdma_user_cm.h>
#include <unistd.h>

#include <cstring>

#include "emul/srq/rnr_override.h"
#include "hooks/hooks.h"

namespace verbshim {
namespace {

// Later releases append fields to a command, so only its head is taken to be known.
constexpr size_t kMaxCommandBytes = 1024;

template <typename T>
T read_at(const std::byte* bytes, size_t offset) {
  T value{};
  memcpy(&value, bytes + offset, sizeof(value));
  return value;
}

uint64_t node_guid_of(int fd, uint32_t id) {
  rdma_ucm_query_addr_resp response{};
  const struct {
    rdma_ucm_cmd_hdr header;
    rdma_ucm_query query;
  } command{{RDMA_USER_CM_CMD_QUERY, sizeof(rdma_ucm_query), sizeof(response)},
            {reinterpret_cast<uintptr_t>(&response), id, RDMA_USER_CM_QUERY_ADDR}};
  return write(fd, &command, sizeof(command)) == sizeof(command) ? response.node_guid : 0;
}

// `Command` is the body of a connect or an accept.
template <typename Command>
ssize_t write_with_retries(int fd, const std::byte* bytes, size_t length) {
  constexpr size_t kParameters = sizeof(rdma_ucm_cmd_hdr) + offsetof(Command, conn_param);
  constexpr size_t kId = sizeof(rdma_ucm_cmd_hdr) + offsetof(Command, id);
  if (length < kId + sizeof(uint32_t) || length > kMaxCommandBytes) return write(fd, bytes, length);
  const auto parameters = read_at<rdma_ucm_conn_param>(bytes, kParameters);
  const auto node_guid = [&] { return node_guid_of(fd, read_at<uint32_t>(bytes, kId)); };
  if (parameters.valid != 1 || parameters.rnr_retry_count == RnrOverride::kRetryForEver ||
      !RnrOverride::covers(parameters.qp_num, std::ref(node_guid))) {
    return write(fd, bytes, length);
  }
  std::array<std::byte, kMaxCommandBytes> copy{};
  memcpy(copy.data(), bytes, length);
  copy[kParameters + offsetof(rdma_ucm_conn_param, rnr_retry_count)] =
      std::byte{RnrOverride::kRetryForEver};
  return write(fd, copy.data(), length);
}

}  // namespace

ssize_t hooked_cm_write(int fd, const void* buffer, size_t length) {
  // librdmacm also writes a few bytes to sockets and event descriptors of its own.
  if (length <= sizeof(rdma_ucm_cmd_hdr)) return write(fd, buffer, length);
  const auto* bytes = static_cast<const std::byte*>(buffer);
  const auto header = read_at<rdma_ucm_cmd_hdr>(bytes, 0);
  if (sizeof(header) + header.in != length) return write(fd, buffer, length);

  RnrOverride::note_cm_command(
      header.cmd == RDMA_USER_CM_CMD_INIT_QP_ATTR && header.in >= sizeof(rdma_ucm_init_qp_attr) &&
      read_at<rdma_ucm_init_qp_attr>(bytes, sizeof(header)).qp_state == IBV_QPS_RTS);
  if (header.cmd == RDMA_USER_CM_CMD_CONNECT) {
    return write_with_retries<rdma_ucm_connect>(fd, bytes, length);
  }
  if (header.cmd == RDMA_USER_CM_CMD_ACCEPT) {
    return write_with_retries<rdma_ucm_accept>(fd, bytes, length);
  }
  return write(fd, buffer, length);
}

}  // namespace verbshim
