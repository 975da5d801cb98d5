#pragma once

#include "tools/verbs/connection_manager.h"

// Queue pairs of each kind, ready to talk to those of the other end.
namespace verbshim::tools {

// One way for messages to go: from `sender` to the other end's `receiver`, and so the other way
// too. They are received through `srq` if there is one.
struct Path {
  ibv_qp* sender;
  ibv_qp* receiver;
  ibv_srq* srq;
  ibv_send_wr addressing{};

  // The bytes in front of each message in its receive buffer.
  [[nodiscard]] uint32_t header_bytes() const {
    return receiver->qp_type == IBV_QPT_UD ? sizeof(ibv_grh) : 0;
  }
  void post_receive(ibv_sge buffer, uint64_t id) const;
  void post_send(ibv_sge buffer, unsigned flags = 0) const;
};

class RcConnections {
 public:
  // iWARP always takes the RDMA CM. InfiniBand never does, since that would need IPoIB.
  enum class Setup { by_hand, rdma_cm };

  RcConnections(TestBed& bed, const OptionalVerbs& verbs, Setup setup = Setup::by_hand);

  // Connections that are made from now on receive through one SRQ.
  void share_receives() { srq_ = bench_.make_srq(); }
  Path connect();
  [[nodiscard]] const Workbench& bench() const { return bench_; }

 private:
  Owned<ibv_context> open(Setup setup);

  TestBed& bed_;
  Route route_;
  std::optional<ConnectionManager> manager_;
  const Workbench bench_;
  Owned<ibv_srq> srq_;
  std::list<Link> links_;
};

// UD queue pairs, which the plugin makes reliable.
class DatagramEndpoints {
 public:
  DatagramEndpoints(TestBed& bed, const OptionalVerbs& verbs);

  ibv_qp* add();
  Path path(ibv_qp* sender, ibv_qp* receiver);
  [[nodiscard]] const Workbench& bench() const { return bench_; }

 private:
  TestBed& bed_;
  const Workbench bench_;
  Route route_;
  Owned<ibv_ah> ah_;
  std::list<Owned<ibv_qp>> qps_;
};

class XrcConnection {
 public:
  XrcConnection(TestBed& bed, const OptionalVerbs& verbs);

  Path add_srq();
  [[nodiscard]] const Workbench& bench() const { return bench_; }

 private:
  TestBed& bed_;
  const Workbench bench_;
  Owned<ibv_xrcd> xrcd_;
  std::list<Owned<ibv_srq>> srqs_;
  Link link_;
};

}  // namespace verbshim::tools
