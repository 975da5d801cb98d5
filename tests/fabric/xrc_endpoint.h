#pragma once

#include <fcntl.h>

#include "tests/fabric/mailbox.h"
#include "tests/fabric/node.h"
#include "tests/fabric/posting.h"

namespace verbshim::test {

// ibv_close_xrcd is static, and would give the handle's type internal linkage.
inline int close_domain(ibv_xrcd* domain) { return ibv_close_xrcd(domain); }
using Domain = Handle<ibv_xrcd, close_domain>;

// An empty temporary file that names an XRC domain.
class DomainFile {
 public:
  explicit DomainFile(mode_t mode = 0600);
  DomainFile(const DomainFile&) = delete;
  DomainFile& operator=(const DomainFile&) = delete;
  ~DomainFile();

  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  std::string path_;
};

// These return null and leave errno if the verb fails.
Domain try_open_domain(const Device& device, int fd, int flags);
// The file is opened read-only, and closed again before this returns.
Domain try_open_domain(const Device& device, const std::string& path, int flags);
Qp try_open_receiver(ibv_xrcd* domain, uint32_t number);

Domain private_domain(const Device& device);
Domain shared_domain(const Device& device, const DomainFile& file);
Qp make_receiver(ibv_xrcd* domain);
Qp open_receiver(ibv_xrcd* domain, uint32_t number);

// An XRC SRQ in a protection domain of its own, with its completion queue and buffers.
class XrcTarget {
 public:
  XrcTarget(const Device& device, ibv_xrcd* domain, const MailboxSpec& spec = {},
            bool receiving = true);

  [[nodiscard]] ibv_srq* srq() const { return srq_.get(); }
  [[nodiscard]] ibv_pd* pd() const { return pd_.get(); }
  [[nodiscard]] uint32_t number() const { return number_; }
  [[nodiscard]] Inbox& inbox() { return inbox_; }

  void post_receives(uint32_t count) { inbox_.post(srq(), count); }
  // Throws unless that message is the next to arrive, and posts its buffer again.
  ibv_wc expect(uint64_t seed, size_t length);

 private:
  Pd pd_;
  Inbox inbox_;
  Srq srq_;
  uint32_t number_ = 0;
};

// An XRC send queue pair in RESET. With `send_ops` it posts through ibv_qp_ex.
class XrcSender {
 public:
  explicit XrcSender(const Device& device, const MailboxSpec& spec = {}, uint64_t send_ops = 0);

  [[nodiscard]] ibv_qp* qp() const { return qp_.get(); }
  [[nodiscard]] Outbox& outbox() { return outbox_; }

  void post(uint32_t srq_number, const Send& request, const Operands& operands = {}) const;
  // Posts a message whose request id is its seed.
  void send(uint32_t srq_number, uint64_t seed, size_t length, Send how = {});
  // Posts and waits for the result.
  ibv_wc_status perform(uint32_t srq_number, const Send& request, const Operands& operands = {});
  // One message from end to end. Returns the receiver's completion.
  ibv_wc deliver(XrcTarget& target, uint64_t seed, size_t length = kShort, const Send& how = {});

 private:
  bool extended_;
  Outbox outbox_;
  Qp qp_;
};

}  // namespace verbshim::test
