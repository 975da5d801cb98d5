#include "emul/rd/addresses.h"

#include <cstring>

namespace verbshim {

Destination destination_of(const Device& device, const ibv_ah_attr& attr) {
  constexpr uint16_t kFirstMulticastLid = 0xc000;
  Destination destination{.attr = attr, .route = {}};
  Ip& remote = destination.route.remote;
  if (attr.is_global != 0) {
    remote = Ip::of(attr.grh.dgid);
  } else {
    // It only has to tell peers apart.
    remote.bytes[0] = attr.dlid >= kFirstMulticastLid ? 0xff : 0;
    memcpy(&remote.bytes[2], &attr.dlid, sizeof(attr.dlid));
  }
  if (remote.is_multicast() && !device.is_iwarp()) {
    destination.refusal = "it is a multicast group";
    return destination;
  }
  const Resolution resolution = resolve(device, attr);
  if (resolution.route) destination.route = *resolution.route;
  destination.refusal = resolution.refusal;
  return destination;
}

}  // namespace verbshim
