// How libibverbs and librdmacm learn of devices, and of the driver that each belongs to.
#include <linux/netlink.h>
#include <rdma/rdma_netlink.h>
#include <rdma/rdma_user_cm.h>

#include "tests/models/file.h"

namespace model {
namespace {

class Netlink final : public File {
 public:
  int write(std::span<const uint8_t> command) override {
    request_ = DriverData{command, {}}.request<nlmsghdr>();
    const int operation = RDMA_NL_GET_OP(request_.nlmsg_type);
    if (operation == RDMA_NLDEV_CMD_GET) {
      for (const Host& host : fabric().hosts) describe_device(host);
      begin(NLMSG_DONE, NLM_F_MULTI);
      append(int32_t{0});
    } else if (operation == RDMA_NLDEV_CMD_GET_CHARDEV) {
      describe_file(device_index(command.subspan(NLMSG_HDRLEN)));
    } else {
      begin(NLMSG_ERROR, 0);
      append(nlmsgerr{-EOPNOTSUPP, request_});
    }
    return 0;
  }

  std::vector<uint8_t>* reply() override { return &reply_; }

 private:
  // A request for the connection manager's file names no device.
  static std::optional<uint32_t> device_index(std::span<const uint8_t> attributes) {
    while (attributes.size() >= NLA_HDRLEN) {
      const auto header = DriverData{attributes, {}}.request<nlattr>();
      if (header.nla_type == RDMA_NLDEV_ATTR_DEV_INDEX) {
        return DriverData{attributes.subspan(NLA_HDRLEN), {}}.request<uint32_t>();
      }
      attributes = attributes.subspan(NLA_ALIGN(header.nla_len));
    }
    return std::nullopt;
  }

  void describe_device(const Host& host) {
    begin(request_.nlmsg_type, NLM_F_MULTI);
    add(RDMA_NLDEV_ATTR_DEV_INDEX, host.index);
    add_text(RDMA_NLDEV_ATTR_DEV_NAME, host.name());
    add(RDMA_NLDEV_ATTR_PORT_INDEX, uint32_t{1});
    add(RDMA_NLDEV_ATTR_NODE_GUID, host.guid());
    add(RDMA_NLDEV_ATTR_DEV_NODE_TYPE,
        static_cast<uint8_t>(profile().is_iwarp ? IBV_NODE_RNIC : IBV_NODE_CA));
  }

  void describe_file(std::optional<uint32_t> device) {
    begin(request_.nlmsg_type, 0);
    add(RDMA_NLDEV_ATTR_CHARDEV, kDeviceNumber);
    add(RDMA_NLDEV_ATTR_CHARDEV_ABI, device ? profile().abi_version : RDMA_USER_CM_ABI_VERSION);
    add_text(RDMA_NLDEV_ATTR_CHARDEV_NAME, device ? "uverbs" + std::to_string(*device) : "rdma_cm");
    if (device) add(RDMA_NLDEV_ATTR_UVERBS_DRIVER_ID, profile().driver_id);
  }

  void begin(uint16_t type, uint16_t flags) {
    message_start_ = reply_.size();
    append(nlmsghdr{0, type, flags, request_.nlmsg_seq, request_.nlmsg_pid});
  }

  void append_bytes(const void* bytes, size_t length) {
    const size_t end = reply_.size();
    reply_.resize(end + NLA_ALIGN(length));
    std::memcpy(&reply_[end], bytes, length);
    const auto message_length = static_cast<uint32_t>(reply_.size() - message_start_);
    std::memcpy(&reply_[message_start_], &message_length, sizeof message_length);
  }

  template <class T>
  void append(const T& value) {
    append_bytes(&value, sizeof value);
  }

  template <class T>
  void add(uint16_t type, const T& value) {
    append(nlattr{NLA_HDRLEN + sizeof value, type});
    append(value);
  }

  void add_text(uint16_t type, const std::string& text) {
    append(nlattr{static_cast<uint16_t>(NLA_HDRLEN + text.size() + 1), type});
    append_bytes(text.c_str(), text.size() + 1);
  }

  nlmsghdr request_{};
  std::vector<uint8_t> reply_;
  size_t message_start_ = 0;
};

}  // namespace

std::unique_ptr<File> open_netlink() { return std::make_unique<Netlink>(); }

}  // namespace model
