#include "tests/support/device.h"

#include <sys/mman.h>

#include <cstdlib>
#include <system_error>
#include <utility>

namespace verbshim::test {
namespace {

// mana refuses rights to what it lacks.
ibv_mr* register_memory(ibv_pd* pd, void* start, size_t size, uint64_t iova, unsigned access) {
  constexpr unsigned kOptional = IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_MW_BIND;
  ibv_mr* mr = ibv_reg_mr_iova2(pd, start, size, iova, access);
  if (mr == nullptr && errno == EINVAL)
    mr = ibv_reg_mr_iova2(pd, start, size, iova, access & ~kOptional);
  return check(mr, "ibv_reg_mr");
}

}  // namespace

void throw_error(int error, const char* what) {
  throw std::system_error(error, std::generic_category(), what);
}

std::string default_device_name() {
  const char* name = std::getenv("TEST_DEVICE");
  return name != nullptr ? name : "sim0";
}

ScopedEnv::ScopedEnv(const char* name, const std::string& value) : name_(name) {
  const char* previous = std::getenv(name);
  was_set_ = previous != nullptr;
  if (was_set_) previous_ = previous;
  setenv(name, value.c_str(), 1);
}

ScopedEnv::~ScopedEnv() {
  if (was_set_) {
    setenv(name_, previous_.c_str(), 1);
  } else {
    unsetenv(name_);
  }
}

ScopedEmulation::ScopedEmulation(const char* value) {
  for (const char* name : {"VERBSHIM_SRQ", "VERBSHIM_XRC", "VERBSHIM_CQ_EX", "VERBSHIM_QP_EX",
                           "VERBSHIM_CQ_RESIZE", "VERBSHIM_INLINE_DATA", "VERBSHIM_QUERY_QP"}) {
    settings_.emplace_back(name, value);
  }
}

Context open_context(const std::string& name) {
  int count = 0;
  const Handle<ibv_device*, ibv_free_device_list> list(
      check(ibv_get_device_list(&count), "ibv_get_device_list"));
  for (ibv_device* device : std::span(list.get(), count)) {
    if (name == ibv_get_device_name(device)) {
      return Context(check(ibv_open_device(device), "ibv_open_device"));
    }
  }
  throw_error(ENODEV, name.c_str());
}

Pd make_pd(ibv_context* context) { return Pd(check(ibv_alloc_pd(context), "ibv_alloc_pd")); }

Device::Device(const std::string& name) : Device(open_context(name)) {}

Device::Device(Context context) : context_(std::move(context)), pd_(make_pd(context_.get())) {}

Device::Device(ibv_context* borrowed) : pd_(make_pd(borrowed)) {}

ibv_device_attr Device::attributes() const {
  ibv_device_attr attributes{};
  check(ibv_query_device(context(), &attributes), "ibv_query_device");
  return attributes;
}

ibv_gid Device::gid(int index) const {
  ibv_gid gid{};
  check(ibv_query_gid(context(), kPort, index, &gid), "ibv_query_gid");
  return gid;
}

Channel Device::make_channel() const {
  return Channel(check(ibv_create_comp_channel(context()), "ibv_create_comp_channel"));
}

Cq Device::make_cq(int entries, ibv_comp_channel* channel) const {
  return Cq(check(ibv_create_cq(context(), entries, nullptr, channel, 0), "ibv_create_cq"));
}

Srq Device::make_srq(uint32_t max_wr, uint32_t max_sge) const {
  ibv_srq_init_attr init{};
  init.attr.max_wr = max_wr;
  init.attr.max_sge = max_sge;
  return Srq(check(ibv_create_srq(pd(), &init), "ibv_create_srq"));
}

Ah Device::make_ah(const ibv_gid& destination, int source_index) const {
  ibv_ah_attr route = route_to(destination, source_index);
  return Ah(check(ibv_create_ah(pd(), &route), "ibv_create_ah"));
}

ibv_ah_attr route_to(const ibv_gid& destination, int source_index) {
  ibv_ah_attr route{};
  route.is_global = 1;
  route.port_num = kPort;
  route.grh.dgid = destination;
  route.grh.sgid_index = static_cast<uint8_t>(source_index);
  route.grh.hop_limit = 64;
  return route;
}

Buffer::Buffer(ibv_pd* pd, size_t size, unsigned access)
    : size_(size),
      memory_(map(size)),
      iova_(reinterpret_cast<uintptr_t>(data())),
      mr_(register_memory(pd, data(), size, iova_, access)) {}

Buffer::Buffer(ibv_pd* pd, size_t size, unsigned access, uint64_t iova)
    : size_(size),
      memory_(map(size)),
      iova_(iova),
      mr_(register_memory(pd, data(), size, iova, access)) {}

std::unique_ptr<uint8_t, Buffer::Unmap> Buffer::map(size_t size) {
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw_error(errno, "mmap");
  return {static_cast<uint8_t*>(memory), Unmap{size}};
}

void Buffer::Unmap::operator()(uint8_t* memory) const { munmap(memory, size); }

}  // namespace verbshim::test
