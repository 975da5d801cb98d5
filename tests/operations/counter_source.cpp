// Publishes known counters until its input ends: on each device that an argument names, the n-th
// counter is n, and one peer is on its first path and one on a standby.
#include <unistd.h>

#include <cstdio>

#include "common/counter_file.h"

int main(int argc, char** argv) {
  using namespace verbshim;
  const std::array<uint8_t, 16> near{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, 7};
  const std::array<uint8_t, 16> far{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, 8};
  const std::array<uint8_t, 16> standby{0x20, 0x01, 0x0d, 0xb8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 8};
  for (const char* device : std::span(argv + 1, argc - 1)) {
    Counters& counters = acquire_counters(device);
    uint64_t value = 0;
    for (const CounterField& field : kCounterFields) (counters.*field.member).set(++value);
    publish_paths(counters,
                  std::array{PeerPath{near, near, device}, PeerPath{far, standby, "spare0"}});
  }
  puts("ready");
  fflush(stdout);
  getchar();
}
