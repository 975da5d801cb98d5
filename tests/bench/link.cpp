#include "tests/bench/link.h"

#include <algorithm>
#include <stdexcept>

namespace verbshim::bench {

void Link::expect(uint32_t length, bool verify) {
  if (length > shape_.capacity) throw_error(EMSGSIZE, "a message longer than the buffers");
  length_ = length;
  verify_ = verify;
}

bool Link::send(unsigned connection) {
  if (sending_ == shape_.window || !post(connection, length_)) return false;
  ++sending_;
  ++sent_;
  return true;
}

void Link::note_arrival(std::span<uint8_t> message) {
  if (message.size() != length_) throw std::runtime_error("a message has the wrong length");
  if (verify_) {
    check_payload(message, kSeed);
    std::ranges::fill(message, 0);
  }
  ++received_;
}

std::unique_ptr<Link> make_link(const std::string& name, const LinkShape& shape) {
  const std::string kind = name.substr(0, name.find('/'));
  if (kind == "rxm" || kind == "rxd") return make_libfabric_link(kind, shape);
  if (kind == "ucx") return make_ucx_link(shape);
  return make_verbs_link(kind, shape);
}

std::string device_at(Site site) {
  return ibv_get_device_name(Node(site, {{"VERBSHIM_RD", "off"}}).context()->device);
}

}  // namespace verbshim::bench
