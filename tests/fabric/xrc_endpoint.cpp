#include "tests/fabric/xrc_endpoint.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>

namespace verbshim::test {
namespace {

constexpr uint32_t kInlineBytes = 64;

Srq make_xrc_srq(ibv_xrcd* domain, ibv_pd* pd, ibv_cq* cq, uint32_t depth) {
  ibv_srq_init_attr_ex init{};
  init.attr.max_wr = depth;
  init.attr.max_sge = 1;
  init.comp_mask =
      IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ | IBV_SRQ_INIT_ATTR_PD;
  init.srq_type = IBV_SRQT_XRC;
  init.xrcd = domain;
  init.pd = pd;
  init.cq = cq;
  return Srq(check(ibv_create_srq_ex(pd->context, &init), "ibv_create_srq_ex"));
}

}  // namespace

DomainFile::DomainFile(mode_t mode) : path_("/tmp/xrc-domain-XXXXXX") {
  const int fd = mkstemp(path_.data());
  if (fd < 0) throw_error(errno, "mkstemp");
  close(fd);
  check(chmod(path_.c_str(), mode), "chmod");
}

DomainFile::~DomainFile() { unlink(path_.c_str()); }

Domain try_open_domain(const Device& device, int fd, int flags) {
  ibv_xrcd_init_attr init{
      .comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, .fd = fd, .oflags = flags};
  return Domain(ibv_open_xrcd(device.context(), &init));
}

Domain try_open_domain(const Device& device, const std::string& path, int flags) {
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (fd < 0) return nullptr;
  Domain domain = try_open_domain(device, fd, flags);
  const int error = errno;
  close(fd);
  errno = error;
  return domain;
}

Qp try_open_receiver(ibv_xrcd* domain, uint32_t number) {
  ibv_qp_open_attr attr{};
  attr.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
  attr.qp_num = number;
  attr.xrcd = domain;
  attr.qp_type = IBV_QPT_XRC_RECV;
  return Qp(ibv_open_qp(domain->context, &attr));
}

Domain private_domain(const Device& device) {
  return Domain(check(try_open_domain(device, -1, O_CREAT).release(), "ibv_open_xrcd"));
}

Domain shared_domain(const Device& device, const DomainFile& file) {
  return Domain(check(try_open_domain(device, file.path(), O_CREAT).release(), "ibv_open_xrcd"));
}

Qp make_receiver(ibv_xrcd* domain) {
  ibv_qp_init_attr_ex init{};
  init.qp_type = IBV_QPT_XRC_RECV;
  init.comp_mask = IBV_QP_INIT_ATTR_XRCD;
  init.xrcd = domain;
  return Qp(check(ibv_create_qp_ex(domain->context, &init), "ibv_create_qp_ex"));
}

Qp open_receiver(ibv_xrcd* domain, uint32_t number) {
  return Qp(check(try_open_receiver(domain, number).release(), "ibv_open_qp"));
}

XrcTarget::XrcTarget(const Device& device, ibv_xrcd* domain, const MailboxSpec& spec,
                     bool receiving)
    : pd_(make_pd(device.context())),
      inbox_(device, pd(), spec, 0),
      srq_(make_xrc_srq(domain, pd(), inbox_.cq(), spec.depth)) {
  check(ibv_get_srq_num(srq(), &number_), "ibv_get_srq_num");
  if (receiving) post_receives(spec.depth);
}

ibv_wc XrcTarget::expect(uint64_t seed, size_t length) {
  const ibv_wc arrival = next_completion(inbox_.cq());
  inbox_.verify(arrival, seed, length);
  inbox_.post_again(srq(), arrival);
  return arrival;
}

XrcSender::XrcSender(const Device& device, const MailboxSpec& spec, uint64_t send_ops)
    : extended_(send_ops != 0),
      outbox_(device, spec),
      qp_(make_qp(device.pd(), {.type = IBV_QPT_XRC_SEND,
                                .send_cq = outbox_.cq(),
                                .send_depth = spec.depth,
                                .recv_depth = 0,
                                .inline_bytes = kInlineBytes,
                                .send_ops = send_ops})) {}

void XrcSender::post(uint32_t srq_number, const Send& request, const Operands& operands) const {
  if (extended_) {
    post_extended(qp(), request, operands, srq_number);
  } else {
    check(try_post_xrc(qp(), request, operands, srq_number), "ibv_post_send");
  }
}

void XrcSender::send(uint32_t srq_number, uint64_t seed, size_t length, Send how) {
  how.id = seed;
  how.sge = outbox_.compose(seed, length);
  post(srq_number, how);
}

ibv_wc_status XrcSender::perform(uint32_t srq_number, const Send& request,
                                 const Operands& operands) {
  post(srq_number, request, operands);
  return outbox_.outcome(request.id);
}

ibv_wc XrcSender::deliver(XrcTarget& target, uint64_t seed, size_t length, const Send& how) {
  send(target.number(), seed, length, how);
  outbox_.confirm(seed);
  return target.expect(seed, length);
}

}  // namespace verbshim::test
