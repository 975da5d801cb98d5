#include "emul/device/device_ops.h"

#include <cerrno>
#include <type_traits>

namespace verbshim {
namespace {

template <typename Result, typename... Parameters>
void default_to_unsupported(Result (*&op)(Parameters...)) {
  op = [](Parameters...) -> Result {
    if constexpr (std::is_pointer_v<Result>) {
      errno = EOPNOTSUPP;
      return nullptr;
    } else if constexpr (!std::is_void_v<Result>) {
      return errno = EOPNOTSUPP;
    }
  };
}

}  // namespace

DeviceOps DeviceOps::unsupported() {
  DeviceOps ops;
#define VERBSHIM_DEFAULT(name, result, parameters) default_to_unsupported(ops.name);
  VERBSHIM_OPS(VERBSHIM_DEFAULT)
#undef VERBSHIM_DEFAULT
  ops.query_qp_data_in_order = [](ibv_qp*, ibv_wr_opcode, uint32_t) { return 0; };
  return ops;
}

void DeviceOps::adopt(const DeviceOps& vendor) {
#define VERBSHIM_ADOPT(name, result, parameters) \
  if (vendor.name != nullptr) this->name = vendor.name;
  VERBSHIM_OPS(VERBSHIM_ADOPT)
#undef VERBSHIM_ADOPT
}

}  // namespace verbshim
