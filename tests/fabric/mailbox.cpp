#include "tests/fabric/mailbox.h"

#include <stdexcept>
#include <string>

namespace verbshim::test {
namespace {

void require_success(const char* what, uint64_t seed, ibv_wc_status status) {
  if (status == IBV_WC_SUCCESS) return;
  throw std::runtime_error(what + std::to_string(seed) + ": " + ibv_wc_status_str(status));
}

}  // namespace

Outbox::Outbox(const Device& device, const MailboxSpec& spec)
    : spec_(spec),
      cq_(device.make_cq(static_cast<int>(spec.depth), spec.channel)),
      buffer_(device.pd(), spec.depth * spec.capacity, IBV_ACCESS_LOCAL_WRITE) {}

ibv_sge Outbox::compose(uint64_t seed, size_t length) {
  if (length > spec_.capacity) throw std::length_error("the message does not fit the outbox");
  const size_t offset = composed_++ % spec_.depth * spec_.capacity;
  fill_payload(buffer_.bytes(offset, length), seed);
  return buffer_.sge(offset, length);
}

ibv_wc_status Outbox::outcome(uint64_t id) const {
  const ibv_wc wc = next_completion(cq());
  require_equal("the next completed send", wc.wr_id, id);
  return wc.status;
}

void Outbox::confirm(uint64_t first, uint64_t count) const {
  for (uint64_t id = first; id != first + count; ++id) require_success("sending ", id, outcome(id));
}

Inbox::Inbox(const Device& device, ibv_pd* pd, const MailboxSpec& spec, size_t header)
    : depth_(spec.depth),
      header_(header),
      slot_size_(header + spec.capacity),
      cq_(device.make_cq(static_cast<int>(spec.depth), spec.channel)),
      buffer_(pd, spec.depth * slot_size_, IBV_ACCESS_LOCAL_WRITE) {}

uint8_t* Inbox::header_of(const ibv_wc& wc) const { return buffer_.data() + offset_of(wc.wr_id); }

void Inbox::verify(const ibv_wc& wc, uint64_t seed, size_t length) const {
  require_success("receiving ", seed, wc.status);
  require_equal("the length received", wc.byte_len, header_ + length);
  check_payload({header_of(wc) + header_, length}, seed);
}

bool stays_empty(ibv_cq* cq) {
  constexpr int kQuietMs = 100;
  return !try_completion(cq, kQuietMs);
}

void require_equal(const char* what, uint64_t actual, uint64_t expected) {
  if (actual == expected) return;
  throw std::runtime_error(std::string(what) + " is " + std::to_string(actual) + ", not " +
                           std::to_string(expected));
}

}  // namespace verbshim::test
